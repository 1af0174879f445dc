"""Which plugins are active: discovery, config, options and the registry."""
