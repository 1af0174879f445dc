"""`Reporter`: the base class for one run of a trainer, with its ending, its stop and its saves."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any, ClassVar, Self

from trainhooks import ConfigError, get_logger
from trainhooks.specs import Kind, Status
from trainhooks.support import WarnOnce, describe

from ._adapter import Link, running
from ._patches import Patches

log = get_logger(__name__)


class Reporter:
    """One run of an attached trainer. A subclass translates its events, and overrides what it can do.

    Attributes:
        framework: What plugins see as `run.framework`.
        link: The hooks and the settings that the trainer is attached with.
        trainer: The trainer.
        loop: What the run is reported to. `options` are further arguments of `hooks.loop`.
        patches: Changes to the framework, which are undone when the run ends.
    """

    framework: ClassVar[str]

    def __init__(self, link: Link, trainer: Any, kind: Kind = "fit", **options: Any) -> None:
        self.link = link
        self.trainer = trainer
        self.patches = Patches()
        self.loop = link.hooks.loop(
            kind, framework=self.framework, native=trainer, catch_up=self.catch_up, note=self.note, **options
        )
        self.warn_once = WarnOnce(log)
        self.is_stopping = False
        # Under `trainhooks run --checkpoints`, it saves in place of the framework's defaults.
        self._fit = getattr(trainer, "trainhooks_fit", None) if kind == "fit" else None
        self._saved_at: int | None = None
        self._first_settled_at: int | None = None
        running.append(self)
        self.patches.callback(running.remove, self)

    @classmethod
    def report(
        cls, link: Link, trainer: Any, original: Callable[..., Any], /, *args: Any, **kwargs: Any
    ) -> Any:
        """For `Adapter.entry_points`: makes a reporter, has it `run`, and ends its run whatever happens."""
        with cls(link, trainer) as reporter:
            return reporter.run(original, *args, **kwargs)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self.finish(error)

    def __reduce__(self) -> tuple[Any, ...]:
        return _Copy, ()

    # What a subclass overrides

    def run(self, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Listen to the trainer, and call its own method."""
        raise NotImplementedError

    def stop(self) -> None:
        """Have the framework train on no further batch."""

    def save(self) -> None:
        """Have the framework save a checkpoint now, since a plugin has requested one."""
        self.warn_once("a plugin requests checkpoints, but this adapter cannot save one")

    def save_at_stop(self) -> None:
        """Save after a stop that leaves work to do, or after any stop with the setting `save_at_stop`."""
        self.save()

    def status(self) -> Status | None:
        """How a run without an error ended: `"stopped"` if the framework itself ended it early."""
        return None

    def catch_up(self) -> None:
        """Report a batch whose step is done, if the user's code saves or validates before we hear of it."""

    def note(self) -> Any:
        """A number, a text or a tuple for the checkpoint. It comes back as `loop.resume_point.note`."""
        return None

    # What a subclass calls

    def settle(self) -> bool:
        """Save and stop as plugins have asked. Call it wherever the framework could resume, on all ranks.

        Returns whether training must end.
        """
        loop = self.loop
        run = loop.run
        fit = self._fit
        if fit and fit.finished:
            self.stop()
            return True
        if self._first_settled_at is None:
            self._first_settled_at = run.iteration
        must_stop = loop.should_stop()
        if loop.should_save():
            if fit:
                fit.save(self.trainer)
            if not fit or "checkpoint" in self.link.settings:
                self.save()
            self._saved_at = run.iteration
            must_stop = loop.should_stop()
        if must_stop and not self.is_stopping:
            self.is_stopping = True
            self.stop()
            # A run that has not trained must not replace a checkpoint.
            has_news = run.requeue and run.iteration > self._first_settled_at
            if loop.may_save and self._saved_at != run.iteration:
                if has_news and fit:
                    fit.save(self.trainer)
                if (has_news and not fit) or self.link.settings.get("save_at_stop"):
                    self.save_at_stop()
        return must_stop

    @contextlib.contextmanager
    def saving(self, *, on_all_ranks: bool = True) -> Iterator[None]:
        """A `with` block around the framework's save of a checkpoint. Pass it over unless `loop.may_save`."""
        if on_all_ranks:  # this also raises a guard's error before a good checkpoint is replaced
            self.loop.should_stop(sync=True)
        with self.loop.saving():
            yield

    def data(self, data: Any, **options: Any) -> Any:
        """A stand-in for the framework's training data, which it opens with `loop.open(data, **options)`."""
        return StandIn(data, lambda: self.loop.open(data, **options))

    def name_parts(self, model: Any, optimizers: Any = (), scaler: Any = None) -> None:
        """A framework may hold objects of other kinds, such as DeepSpeed's optimizers. Those stay unknown."""
        for parts in ((model, optimizers, scaler), (model,)):
            with contextlib.suppress(ConfigError):
                self.loop.name_parts(*parts)
                return

    def call_without_batches(self, handler: Callable[..., Any], *args: Any) -> None:
        """Call the user's code for the end of an epoch whose batches were all done before the resume."""
        try:
            handler(*args)
        except Exception as error:  # such as a mean over this run's batches
            self.warn_once(
                "code for the end of the resumed epoch failed, and is passed over", error=describe(error)
            )

    def finish(self, error: BaseException | None) -> None:
        """Undo the patches, end the run, and drop all attributes, so that no cycle holds the trainer."""
        try:
            self.patches.close()
            fit = self._fit
            self.loop.end(None if error or (fit and fit.finished) else self.status(), error)
            if fit and self.loop.may_save:
                fit.save_final(self.trainer)
        finally:
            vars(self).clear()


class _Copy:
    """A loader's spawned worker may be sent the whole trainer, with its patches. It has no run."""

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return _call_the_original


def _call_the_original(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    return original(*args, **kwargs)


class StandIn:
    """It is the data in all but how it is opened."""

    def __init__(self, data: Any, open_data: Callable[[], Iterable[Any]]) -> None:
        self.original = data
        self._open = open_data

    def __iter__(self) -> Iterator[Any]:
        return iter(self._open())

    def __len__(self) -> int:
        return len(self.original)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.original, name)

    def __reduce__(self) -> tuple[Any, ...]:
        return _same, (self.original,)


def _same(data: Any) -> Any:
    return data


def batches_in(steps: int, epoch_length: int | None, accumulation: int) -> tuple[int, int]:
    """The batches and the whole epochs in so many updates, if each epoch's last update may be short."""
    epochs, steps = divmod(steps, math.ceil(epoch_length / accumulation)) if epoch_length else (0, steps)
    return epochs * (epoch_length or 0) + steps * accumulation, epochs
