"""Generates the function that calls one hook's implementations.

The calls are written out, as `dataclasses` writes an `__init__`: a loop that unpacks arguments costs three
times as much. The source is made of numbers and fixed words only.
"""

import functools
from collections.abc import Callable
from time import perf_counter  # noqa: F401 (the generated code calls it)
from typing import Any

# Events that come faster than this are timed one in `STRIDE`, a prime, so as not to fall in step with a
# plugin that works every Nth time. Slower ones, as in any real training, are all timed.
FAST_EVENT_SECONDS = 500e-6
STRIDE = 97

_TEMPLATE = """
def build(failed, accounts, functions):
    [{functions}] = functions
    untimed = events = 0
    weight, last_timed = 1, 0.0

    def send({arguments}):
        nonlocal untimed, events, weight, last_timed
        if untimed:
            untimed -= 1{plain_calls}
            return
        now = start = perf_counter()
        events += 1{timed_calls}
        if events > STRIDE and now - last_timed < weight * FAST_EVENT_SECONDS:
            weight, untimed = STRIDE, STRIDE - 1
            events += untimed
        else:
            weight = 1
        last_timed = now

    return send, lambda: events - untimed
"""
_PLAIN_CALL = """
            try: f{index}({arguments})
            except Exception as error: failed({index}, error)"""
_TIMED_CALL = """
        try:
            try: f{index}({arguments})
            finally: accounts[{index}].seconds -= (start - (start := perf_counter())) * weight
        except Exception as error:
            failed({index}, error)
            start = perf_counter()"""


@functools.lru_cache(maxsize=256)
def compile_calls(arity: int, signatures: tuple[tuple[int, ...], ...]) -> Callable[..., Any]:
    """`build(failed, accounts, functions)`, which returns `send` and a function that counts its calls.

    Each signature lists the positions, among the hook's `arity` arguments, that one function takes.
    """

    def names(positions: tuple[int, ...] | range) -> str:
        return ", ".join(f"a{position}" for position in positions)

    def calls(template: str) -> str:
        return "".join(template.format(index=i, arguments=names(taken)) for i, taken in enumerate(signatures))

    source = _TEMPLATE.format(
        functions=", ".join(f"f{index}" for index in range(len(signatures))),
        arguments=names(range(arity)),
        plain_calls=calls(_PLAIN_CALL),
        timed_calls=calls(_TIMED_CALL),
    )
    namespace: dict[str, Any] = {}
    exec(compile(source, "<trainhooks dispatch>", "exec"), globals(), namespace)
    build: Callable[..., Any] = namespace["build"]
    return build
