"""The mistakes that can be made with any adapter."""

import functools
import sys
from collections.abc import Iterable

from trainhooks import ConfigError, Hooks


def check_hooks(hooks: object) -> Hooks:
    if not isinstance(hooks, Hooks):
        raise ConfigError(f"an adapter takes a Hooks, not {type(hooks).__name__}: write Hooks([...]) first")
    return hooks


def check_same_hooks(attached: Hooks, hooks: Hooks) -> None:
    if attached is not hooks:
        raise ConfigError(
            "other hooks are already attached here: detach them, or put all plugins in one Hooks or one list"
        )


def require_parts(target: object, paths: Iterable[str], *packages: str) -> None:
    """Without one of the private parts that an adapter leans on, it would lose events in silence."""
    for path in paths:
        try:
            functools.reduce(getattr, path.split("."), target)
        except AttributeError:
            origins = (cls.__module__.partition(".")[0] for cls in type(target).__mro__)
            package = sys.modules[next(name for name in origins if name in packages)]
            raise ConfigError(
                f"{package.__name__} {package.__version__} has no {path}, which the adapter "
                f"needs: upgrade trainhooks, or install a version that its manual lists as tested"
            ) from None
