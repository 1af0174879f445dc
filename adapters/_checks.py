"""The mistakes that can be made with any adapter."""

from trainhooks import ConfigError, Hooks


def check_hooks(hooks: object) -> Hooks:
    if not isinstance(hooks, Hooks):
        raise ConfigError(f"an adapter takes a Hooks, not {type(hooks).__name__}: write Hooks([...]) first")
    return hooks


def check_same_hooks(attached: Hooks, hooks: Hooks) -> None:
    if attached is not hooks:
        raise ConfigError(
            "other hooks are already attached here: detach them, or put all plugins in one Hooks"
        )
