"""Adds methods to one object, by giving it a subclass of its own class.

A wrapper stored on the object would do the same, but it either makes a reference cycle or, holding the
object weakly, fails in `make_engine().run()`.
"""

from __future__ import annotations

import weakref
from typing import Any

_classes: weakref.WeakValueDictionary[tuple[type, int], type] = weakref.WeakValueDictionary()


def combine(mixin: type, base: type) -> type:
    """A subclass of both that looks like `base`, and whose instances pickle."""

    def reduce(self: Any, protocol: int) -> tuple[Any, ...]:
        return _rebuild, (mixin, base), self.__getstate__()

    combined = _classes.get((mixin, id(base)))
    if combined is None:
        members = {"__module__": base.__module__, "__qualname__": base.__qualname__, "__reduce_ex__": reduce}
        combined = _classes[mixin, id(base)] = type(base.__name__, (mixin, base), members)
    return combined


def mix_in(target: object, mixin: type) -> None:
    if not isinstance(target, mixin):
        target.__class__ = combine(mixin, type(target))
        # CPython reads attributes slowly from a dict that still shares its keys with the old class.
        target.__dict__ = dict(vars(target))


def mix_out(target: object, mixin: type) -> None:
    if type(target).__bases__[0] is mixin:
        target.__class__ = type(target).__bases__[1]


def _rebuild(mixin: type, base: type) -> object:
    return object.__new__(combine(mixin, base))
