"""`Framework`, and the wrappers through which it hears of a script's trainers."""

from __future__ import annotations

import contextlib
import functools
import pkgutil
import sys
import threading
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, ClassVar

from trainhooks import ConfigError, Hooks

from .._loading.command import Command, find_command
from ._checkpoints import Fit, next_fit


class _PerThread(threading.local):
    def __init__(self) -> None:
        self.hooks: Hooks | None = None
        self.running: list[Any] = []


_thread = _PerThread()


class Framework:
    """The base of what an entry point in the group `trainhooks.adapters` names.

    Its module must not import the framework. Its constructor is given the config's `[attach.NAME]` table.

    Attributes:
        trainers: Each trainer class as `module:Class`, with the versions of its package that are served.
        methods: The methods that make a run. `run` is called in their place.
    """

    trainers: ClassVar[Mapping[str, str]]
    methods: ClassVar[tuple[str, ...]]
    _command: Command

    def run(self, trainer: Any, method: str, *args: Any, **kwargs: Any) -> Any:
        """Attach `self.hooks` unless the script has attached its own, then call the trainer's method."""
        raise NotImplementedError

    def run_inside(self, outer: Any, trainer: Any, method: str, *args: Any, **kwargs: Any) -> Any:
        """The same for a trainer that runs inside the run of `outer`. By default it is left alone."""
        return getattr(trainer, method)(*args, **kwargs)

    @property
    def hooks(self) -> Hooks:
        """The command's plugins."""
        if _thread.hooks is None:
            settings = self._command.settings()
            del settings["attach"]
            _thread.hooks = Hooks(**settings)
        return _thread.hooks

    def fit(
        self, trainer: Any, write: Callable[[Any, Path], int], *, is_fit: bool = True
    ) -> contextlib.AbstractContextManager[Fit | None]:
        """Encloses one fit. Gives `None` without `--checkpoints`, or unless `is_fit`.

        All ranks call `write(trainer, folder)`, which returns the optimizer step once all have saved.
        """
        is_saved = is_fit and self._command.checkpoints
        return next_fit(self._command, trainer, write) if is_saved else contextlib.nullcontext()


def intercept(module: Any, trainer: str, name: str, reference: str) -> None:
    """Has a `Framework` run the trainers of a class that has just been imported."""
    command = find_command()
    if command is None:  # it was first imported during a run
        return
    framework = pkgutil.resolve_name(reference)(**command.settings()["attach"].get(name, {}))
    framework._command = command
    versions = framework.trainers[f"{module.__name__}:{trainer}"]

    def wrap(method: str, original: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(original)
        def intercepted(self: Any, *args: Any, **kwargs: Any) -> Any:
            running = _thread.running
            if any(one is self for one in running):
                return original(self, *args, **kwargs)
            _check_version(module.__name__.partition(".")[0], versions)
            run = functools.partial(framework.run_inside, running[-1]) if running else framework.run
            running.append(self)
            try:
                return run(self, method, *args, **kwargs)
            finally:
                running.pop()

        return intercepted

    # The first to be called must be ours, so it also goes around those of a subclass, and of an adapter.
    def wrap_class(cls: Any) -> None:
        for method in framework.methods:
            found = getattr(cls, method)
            if getattr(found, "__code__", None) is not wrap(method, found).__code__:
                setattr(cls, method, wrap(method, found))
        for subclass in cls.__subclasses__():
            wrap_class(subclass)

    base = getattr(module, trainer)
    own = vars(base).get("__init_subclass__")

    def on_subclass(cls: Any, /, **options: Any) -> None:
        (own.__get__(None, cls) if own else super(base, cls).__init_subclass__)(**options)
        wrap_class(cls)

    base.__init_subclass__ = classmethod(on_subclass)
    wrap_class(base)


@functools.cache
def _check_version(package: str, versions: str) -> None:
    if versions:
        from packaging.specifiers import SpecifierSet

        version = sys.modules[package].__version__
        if not SpecifierSet(versions).contains(version, prereleases=True):
            raise ConfigError(
                f"trainhooks run cannot serve {package} {version}: its adapter needs a version {versions}"
            )
