"""The options of `read_dataset` that every stream has, checked."""

from __future__ import annotations

import difflib
import operator
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any, ClassVar, Self

from trainhooks import ConfigError


def _are_names(value: Any) -> bool:
    is_list = isinstance(value, Sequence) and not isinstance(value, str)
    return is_list and all(isinstance(name, str) for name in value) and 0 < len(set(value)) == len(value)


_KINDS = {
    bool: (lambda value: isinstance(value, bool), "True or False"),
    str: (lambda value: isinstance(value, str) and value != "", "a string that is not empty"),
    list: (_are_names, "a list of distinct column names"),
    dict: (lambda value: isinstance(value, Mapping), "a dict"),
}


@dataclass(frozen=True)
class StreamOptions:
    """A source with options of its own adds them as fields of a subclass, which is a frozen dataclass too.

    `checks` says what an option must be: `bool`, `str`, `list` (of column names), `dict`, the least whole
    number allowed, or a pair of a test and the words for what passes it. `aliases` maps what other
    libraries call an option to its name here. A field with `repr=False` is never quoted in an error.
    """

    batch_size: int | None = None
    shuffle: bool = False
    seed: int = 0
    columns: Sequence[str] | None = None
    name: str | None = None
    shuffle_window: int | None = None
    drop_last: bool = False

    checks: ClassVar[dict[str, Any]] = {
        "batch_size": 1,
        "shuffle": bool,
        "seed": 0,
        "columns": list,
        "name": str,
        "shuffle_window": 1,
        "drop_last": bool,
    }
    aliases: ClassVar[dict[str, str]] = {"buffer_size": "shuffle_window"}

    @classmethod
    def parse(cls, given: Mapping[str, Any]) -> Self:
        """Check the hook's `options`. An option that is None keeps its default."""
        shown = {option.name: option.repr for option in fields(cls)}
        values = {}
        for name, value in given.items():
            if name not in shown:
                nearest = cls.aliases.get(name) or next(iter(difflib.get_close_matches(name, shown, 1)), None)
                hint = f"Did you mean {nearest!r}?" if nearest else f"Its options are {', '.join(shown)}."
                raise ConfigError(f"read_dataset has no option {name!r}. {hint}")
            if value is not None:
                values[name] = checked(name, value, cls.checks.get(name), shown=shown[name])
        options = cls(**values)
        if options.shuffle_window and not options.shuffle:
            raise ConfigError("shuffle_window has no effect without shuffle=True.")
        return options


def checked(name: str, value: Any, check: Any, *, shown: bool = True) -> Any:
    if check is None:
        return value
    if isinstance(check, int):
        if isinstance(value, bool) or not hasattr(value, "__index__") or value < check:
            raise ConfigError(f"{name} must be a whole number of at least {check}, not {value!r}.")
        return operator.index(value)
    accepts, wanted = _KINDS.get(check, check)
    if not accepts(value):
        found = repr(value) if shown else f"a {type(value).__name__}"
        raise ConfigError(f"{name} must be {wanted}, not {found}.")
    return check(value) if check in (list, dict) else value
