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
    if isinstance(target, mixin):
        return
    base = type(target)
    # A method that was replaced on the object would hide the mixin's, so it moves to a class below that.
    own = {name: one for name, one in vars(target).items() if callable(vars(mixin).get(name))}
    if own:
        base = type(
            base.__name__, (base,), {"_replaced": own, **{n: staticmethod(f) for n, f in own.items()}}
        )
    target.__class__ = combine(mixin, base)
    # A new dict in any case: CPython reads slowly from one that still shares its keys with the old class.
    target.__dict__ = {name: value for name, value in vars(target).items() if name not in own}


def mix_out(target: object, mixin: type) -> None:
    if type(target).__bases__[0] is mixin:
        base = type(target).__bases__[1]
        own = vars(base).get("_replaced")
        target.__class__ = base.__bases__[0] if own else base
        vars(target).update(own or {})


def _rebuild(mixin: type, base: type) -> object:
    return object.__new__(combine(mixin, base))
