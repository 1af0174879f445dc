"""The options of `read_dataset` that every stream has."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, Self

from trainhooks import ConfigError
from trainhooks.support import Count, Rule, Text, Whole, check_options

Names = Annotated[
    Sequence[str], Rule(lambda names: 0 < len(set(names)) == len(names), "a list of distinct column names")
]


@dataclass(frozen=True)
class StreamOptions:
    """A source with options of its own adds them as fields of a subclass, which is a frozen dataclass too.

    Each is checked against its annotation, and against its rule in `checks` if it has one. `aliases` maps
    what other libraries call an option to its name here.
    """

    batch_size: Count | None = None
    shuffle: bool = False
    seed: Whole = 0
    columns: Names | None = None
    name: Text | None = None
    shuffle_window: Count | None = None
    drop_last: bool = False

    aliases: ClassVar[dict[str, str]] = {"buffer_size": "shuffle_window"}
    checks: ClassVar[dict[str, Any]] = {}

    @classmethod
    def parse(cls, given: Mapping[str, Any]) -> Self:
        """Check the hook's `options`. An option that is None keeps its default."""
        for name in given.keys() & cls.aliases.keys():
            raise ConfigError(f"read_dataset has no option {name!r}. Did you mean {cls.aliases[name]!r}?")
        unset = {name for name in cls.__dataclass_fields__ if given.get(name) is None}
        options = cls(
            **check_options("read_dataset", cls, {k: v for k, v in given.items() if k not in unset})
        )
        for name in cls.checks.keys() - unset:
            check = cls.checks[name]
            if isinstance(check, int):
                check = check.__le__, f"a whole number of {check} or more"
            if isinstance(check, tuple) and not check[0](getattr(options, name)):
                raise ConfigError(f"read_dataset: {name!r} must be {check[1]}")
        if options.shuffle_window and not options.shuffle:
            raise ConfigError("shuffle_window has no effect without shuffle=True.")
        return options
