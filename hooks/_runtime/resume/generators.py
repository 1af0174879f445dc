"""Finds random generators, and takes and restores their states. Never imports torch itself."""

from __future__ import annotations

import ctypes
import functools
import gc
import inspect
import itertools
import random
import sys
from collections import deque
from collections.abc import Container, Iterator, Mapping
from types import SimpleNamespace
from typing import Any

Snapshot = dict[str, Any]

# The search must stay quick in a dataset that holds its rows in lists and dicts.
_MOST_OBJECTS = 1_000
_LONGEST_CONTAINER = 64
_DEEPEST = 7
_METHODS = ("__getitem__", "__getitems__", "__iter__", "__call__")
_LEAVES = (str, bytes, int, float, type, type(None), type(sys))


def capture(own: Mapping[str, Any], leave_out: Container[str] = ()) -> Snapshot:
    """The states of Python's, NumPy's and torch's generators, and of those in `own`."""
    generators = {**_of_process(), **own}
    return {name: _state_of(generator) for name, generator in generators.items() if name not in leave_out}


def restore(snapshot: Snapshot | None, own: Mapping[str, Any]) -> None:
    for name, generator in {**_of_process(), **own}.items():
        if snapshot and name in snapshot:
            _set_state(generator, snapshot[name])


def find_generators(**roots: object) -> dict[str, Any]:
    """The generators that samplers, datasets and transforms hold or name, each under the way to it."""
    found: dict[str, Any] = {}
    seen: set[int] = set()
    waiting = deque((name, root, 0) for name, root in roots.items())
    kinds = _generator_classes()
    while waiting and len(seen) < _MOST_OBJECTS:
        path, thing, depth = waiting.popleft()
        if isinstance(thing, _LEAVES) or id(thing) in seen:
            continue
        seen.add(id(thing))
        if isinstance(thing, kinds):
            if not isinstance(thing, random.SystemRandom):
                found[path] = thing
        elif depth < _DEEPEST:
            waiting.extend((f"{path}.{name}", member, depth + 1) for name, member in _members(thing))
    return found


def _members(thing: Any) -> Iterator[tuple[object, object]]:
    if container := next((kind for kind in (list, tuple, dict) if isinstance(thing, kind)), None):
        if container.__len__(thing) <= _LONGEST_CONTAINER:  # a subclass's own methods may make a whole pass
            yield from enumerate(dict.values(thing) if container is dict else container.__iter__(thing))
    elif isinstance(thing, enumerate | zip | map | filter | itertools.islice):
        yield from enumerate(gc.get_referents(thing))  # nothing else shows the iterator inside
    elif inspect.isgenerator(thing):
        yield from list(inspect.getgeneratorlocals(thing).items())
    elif inspect.isfunction(thing):
        cells = zip(thing.__code__.co_freevars, thing.__closure__ or (), strict=True)
        yield from ((name, cell.cell_contents) for name, cell in cells if cell != type(cell)())
        kinds = _generator_classes()
        named = ((name, thing.__globals__.get(name)) for name in thing.__code__.co_names)
        yield from ((name, one) for name, one in named if isinstance(one, kinds) or _is_beside(one, thing))
    elif not hasattr(type(thing), "dtype"):  # a tensor or an array
        yield from list(getattr(thing, "__dict__", {}).items())
        kind: Any = type(thing)
        yield from _methods_of(kind).items()


@functools.lru_cache(maxsize=256)
def _methods_of(kind: type) -> dict[str, Any]:
    """Those that give rows, and those that they call."""
    methods: dict[str, Any] = {}
    names = list(_METHODS)
    for name in names:
        method = inspect.getattr_static(kind, name, None)
        if inspect.isfunction(method) and name not in methods:
            methods[name] = method
            names.extend(method.__code__.co_names)
    return methods


def _is_beside(thing: object, function: Any) -> bool:
    """Whether a global is a function of the same module, which may use a generator in its turn."""
    return inspect.isfunction(thing) and thing.__globals__ is function.__globals__


def _generator_classes() -> tuple[type, ...]:
    numpy = sys.modules.get("numpy.random")
    torch = sys.modules.get("torch")
    of_numpy = (numpy.RandomState, numpy.Generator) if numpy else ()
    return (random.Random, *of_numpy, *((torch.Generator,) if torch else ()))


def _of_process() -> dict[str, Any]:
    generators: dict[str, Any] = {"python": random}
    if numpy := sys.modules.get("numpy"):
        generators["numpy"] = numpy.random
    if torch := sys.modules.get("torch"):
        generators["torch"] = torch.default_generator
        for device in (torch.cuda, torch.xpu):
            for index, generator in enumerate(device.default_generators if device.is_initialized() else ()):
                generators[f"{device.__name__}:{index}"] = generator
        if torch.backends.mps.is_available() and torch.utils.data.get_worker_info() is None:
            mps = torch.mps
            generators["torch.mps"] = SimpleNamespace(
                get_state=mps.get_rng_state, set_state=mps.set_rng_state
            )
    return generators


def _state_of(generator: Any) -> Any:
    if hasattr(generator, "getstate"):
        return generator.getstate()
    if hasattr(generator, "randint"):  # NumPy's older kind
        return generator.get_state(legacy=False)
    if hasattr(generator, "bit_generator"):
        return generator.bit_generator.state
    state = generator.get_state()
    return ctypes.string_at(state.data_ptr(), state.numel())  # a tensor is slow to send from a worker


def _set_state(generator: Any, state: Any) -> None:
    if hasattr(generator, "getstate"):
        generator.setstate((state[0], tuple(state[1]), state[2]))
    elif hasattr(generator, "randint"):
        generator.set_state(state)
    elif hasattr(generator, "bit_generator"):
        generator.bit_generator.state = state
    else:
        torch = sys.modules["torch"]
        generator.set_state(torch.frombuffer(bytearray(state), dtype=torch.uint8))
