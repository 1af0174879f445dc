"""Changes other libraries' objects in a way that can be undone."""

from __future__ import annotations

import contextlib
import functools
import weakref
from collections.abc import Callable
from typing import Any

_classes: weakref.WeakValueDictionary[tuple[type, int], type] = weakref.WeakValueDictionary()


class Patches(contextlib.ExitStack):
    """All that a run has changed in its framework. `close` puts it back, the last change first."""

    def set(self, owner: object, name: str, value: object) -> None:
        """Give one object another attribute."""
        if name in vars(owner):
            self.callback(setattr, owner, name, vars(owner)[name])
        else:
            self.callback(vars(owner).pop, name, None)
        setattr(owner, name, value)

    def wrap(self, owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
        """Have `owner.name(...)` call `wrapper(original, ...)`."""
        wrapped = functools.partial(wrapper, getattr(owner, name))
        if name == "__call__":  # Python looks for it in the class alone
            self.callback(setattr, owner, "__class__", type(owner))
            self.set(owner, "_trainhooks_call", wrapped)
            owner.__class__ = subclass(_Called, type(owner))
        else:
            self.set(owner, name, wrapped)


class _Called:
    _trainhooks_call: Callable[..., Any]

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._trainhooks_call(*args, **kwargs)


def subclass(mixin: type, base: type) -> type:
    """A subclass of both that looks like `base`, and whose instances pickle."""

    def reduce(self: Any, protocol: int) -> tuple[Any, ...]:
        return _rebuild, (getattr(mixin, "made_by", mixin), base), self.__getstate__()

    combined = _classes.get((mixin, id(base)))
    if combined is None:
        members = {"__module__": base.__module__, "__qualname__": base.__qualname__, "__reduce_ex__": reduce}
        combined = type(base.__name__, (mixin, base), members)
        _classes[mixin, id(base)] = combined
    return combined


def _rebuild(maker: Any, base: type) -> object:
    return object.__new__(subclass(maker if isinstance(maker, type) else maker(), base))
