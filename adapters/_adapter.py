"""`Adapter`: the base class that ties hooks to a trainer, and unties them."""

from __future__ import annotations

import dataclasses
import functools
import sys
from collections.abc import Callable, Mapping
from typing import Any, ClassVar

from trainhooks import ConfigError, Hooks

from ._patches import subclass

# The runs that adapters are reporting now, the innermost last.
running: list[Any] = []


@dataclasses.dataclass
class Link:
    """What one trainer is attached with. It lies on the trainer, and holds no trainer.

    Attributes:
        hooks: The adapter's.
        settings: The keyword arguments of every `attach` so far, less those that were `None`.
        is_default: Whether the hooks are those of `trainhooks run`, which give way to the script's own.
    """

    hooks: Hooks
    settings: dict[str, Any] = dataclasses.field(default_factory=dict)
    is_default: bool = False
    _replaced: dict[str, Any] = dataclasses.field(
        default_factory=dict
    )  # entry points that the user had wrapped


class Adapter:
    """Delivers the events of a framework's trainers to `hooks`. A subclass sets these attributes.

    Attributes:
        takes: The trainer's classes, or their names as `package.Class`. Subclasses are taken too.
        private_parts: Attributes of a trainer, such as `loop._step`, without which events would be lost.
        entry_points: For each method of the trainer that makes a run, the function that is called in its
            place with the link, the trainer, the method itself and its arguments: `SomeReporter.report`.
    """

    takes: ClassVar[tuple[type | str, ...]] = ()
    private_parts: ClassVar[tuple[str, ...]] = ()
    entry_points: ClassVar[Mapping[str, Callable[..., Any]]] = {}

    def __init__(self, hooks: Hooks) -> None:
        if not isinstance(hooks, Hooks):
            raise ConfigError(
                f"an adapter takes a Hooks, not {type(hooks).__name__}: write Hooks([...]) first"
            )
        self.hooks = hooks

    @staticmethod
    def link_of(trainer: object) -> Link | None:
        """What a trainer is attached with, if it is."""
        return getattr(trainer, "_trainhooks", None)

    def attach(self, trainer: Any, **settings: Any) -> None:
        """Report every later run of the trainer. A second call only adds its settings."""
        self.check(trainer)
        link = self.link_of(trainer) or self._connect(trainer)
        if link.is_default and link.hooks is not self.hooks:
            link.hooks = self.hooks
            link.is_default = False
        if link.hooks is not self.hooks:
            raise ConfigError(
                "other hooks are already attached here: detach them, or use one Hooks or one list"
            )
        link.settings.update({name: value for name, value in settings.items() if value is not None})

    @classmethod
    def attach_by_default(cls, hooks: Hooks, trainer: Any, **settings: Any) -> None:
        """For `trainhooks run`: attach `hooks`, unless the script attaches its own, before or later."""
        link = cls.link_of(trainer)
        cls(link.hooks if link else hooks).attach(trainer, **settings)
        trainer._trainhooks.is_default |= link is None

    def detach(self, trainer: Any) -> None:
        """Undo `attach`. A run in progress is still reported to its end."""
        link = self.link_of(trainer)
        if link is not None and link.hooks is self.hooks:
            del trainer._trainhooks
            vars(trainer).update(link._replaced)
            if self.entry_points:
                trainer.__class__ = type(trainer).__bases__[1]

    def gradients_ready(self, optimizer: Any = None) -> None:
        """Have `on_gradients` fire now. Call it in your step, after `unscale_` and before you clip."""
        for reporter in running:
            if reporter.link.hooks is self.hooks:
                reporter.loop.gradients_ready(optimizer)

    def check(self, trainer: object) -> str:
        """Raise a `ConfigError` unless this adapter can serve the trainer. Returns its class's package."""
        taken = [one if isinstance(one, str) else _name_of(one) for one in self.takes]
        found = [name for name in map(_name_of, type(trainer).__mro__) if name in taken]
        if not found:
            raise ConfigError(f"{type(self).__name__} takes {taken[0]} objects, not {type(trainer).__name__}")
        package = found[0].partition(".")[0]
        for path in self.private_parts:
            try:
                functools.reduce(getattr, path.split("."), trainer)
            except AttributeError:
                raise ConfigError(
                    f"{package} {sys.modules[package].__version__} has no {path}, which the adapter needs: "
                    f"upgrade trainhooks, or install a version that its manual lists as tested"
                ) from None
        return package

    def _connect(self, trainer: Any) -> Link:
        """A wrapper on the trainer itself would make a reference cycle, so it gets a subclass."""
        replaced = {name: one for name, one in vars(trainer).items() if name in self.entry_points}
        link = Link(self.hooks, _replaced=replaced)
        if self.entry_points:
            trainer.__class__ = subclass(self._mixin(), type(trainer))
        # A new dict in any case: CPython reads slowly from one that still shares its keys with the old class.
        kept = {name: value for name, value in vars(trainer).items() if name not in replaced}
        trainer.__dict__ = {**kept, "_trainhooks": link}
        return link

    @classmethod
    @functools.cache
    def _mixin(cls) -> type:
        def method(name: str, report: Callable[..., Any]) -> Callable[..., Any]:
            def call(trainer: Any, *args: Any, **kwargs: Any) -> Any:
                link = trainer._trainhooks
                original = link._replaced.get(name) or getattr(super(mixin, trainer), name)
                return report(link, trainer, original, *args, **kwargs)

            return call

        methods = {name: method(name, report) for name, report in cls.entry_points.items()}
        mixin: Any = type("Attached", (), methods)
        mixin.made_by = functools.partial(_mixin_of, cls)
        return mixin  # type: ignore[no-any-return]


def _name_of(cls: type) -> str:
    return f"{cls.__module__.partition('.')[0]}.{cls.__name__}"


def _mixin_of(adapter: type[Adapter]) -> type:
    return adapter._mixin()
