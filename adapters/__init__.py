"""One module per framework, each translating its events into a `trainhooks.Loop`."""
