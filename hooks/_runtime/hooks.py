"""`Hooks`: a set of active plugins."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, Self, get_args

from .._loading.config import read_config
from .._loading.registry import register
from .._loading.selection import activate
from .._values.errors import ConfigError, suggest
from .._values.logging import get_logger
from .._values.metrics import MetricConverter, ReadOnly
from .._values.params import flatten_params
from .._values.secrets import redact
from .._values.state import plain_copy
from ..specs import Kind
from .agreement import Agreement
from .artifacts import ArtifactStore
from .counters import Counters, Requests
from .dispatch import Dispatcher, PluginStats
from .life import Life, Memory
from .loop import Loop
from .parts import Parts
from .queue import EventQueue
from .ranks import find_place, warn_of_unjoined_tasks
from .reading import PLAIN_LOOP, Reading
from .run import Live, Run
from .state import pack, unpack

log = get_logger("trainhooks")


class Hooks:
    """A set of active plugins, to hand to an adapter or to drive with `loop()`.

    Args:
        plugins: Instances and entry-point names, called in this order.
        params: Hyperparameters for `on_params`: a mapping, an argparse Namespace or a dataclass.
        log_every: Deliver batch metrics every Nth iteration.
        strict: Let every plugin's errors through, as if all were `critical`.
        sync_every: With several ranks, agree on a stop or a failure every Nth iteration.
        options: The arguments of plugins that are given by name, under that name.
        environment: Whether `TRAINHOOKS_PLUGINS` and `TRAINHOOKS_DISABLE` add and remove plugins.
        name: What to call the job in journals and trackers. A resume under another name starts a new job.
        average_metrics: With several ranks, deliver the mean of their batch metrics.
    """

    def __init__(
        self,
        plugins: Iterable[object] = (),
        *,
        params: object = None,
        log_every: int = 1,
        strict: bool = False,
        sync_every: int = 20,
        options: Mapping[str, Mapping[str, Any]] | None = None,
        environment: bool = True,
        name: str | None = None,
        average_metrics: bool = False,
    ) -> None:
        for option, value in (("log_every", log_every), ("sync_every", sync_every)):
            if type(value) is not int or value < 1:
                raise ConfigError(f"{option!r} must be a whole number of 1 or more, not {value!r}")
        for option, value in (("strict", strict), ("average_metrics", average_metrics)):
            if not isinstance(value, bool):
                raise ConfigError(f"{option!r} must be true or false, not {value!r}")
        if name is not None and not (isinstance(name, str) and 0 < len(name) <= 200):
            raise ConfigError("'name' must be text of 1 to 200 characters")
        self._log_every = log_every
        self._sync_every = sync_every
        self._strict = strict
        self._average_metrics = average_metrics
        self._params = flatten_params({} if params is None else params)
        self._plugins = activate(plugins, options or {}, environment=environment)
        self._manager = register(self._plugins)
        self._convert = MetricConverter()
        stateful = [name for name, plugin in self._plugins.items() if hasattr(plugin, "state_dict")]
        self._memory = Memory(self._params, name and redact(name), stateful)

    @classmethod
    def from_toml(
        cls, path: str | os.PathLike[str], *, plugins: Iterable[object] = (), params: object = None
    ) -> Self:
        """Read the arguments and each plugin's options from their own file, or `[tool.trainhooks]`.

        `plugins` are called after the file's, and `params` win over the file's.
        """
        overrides = flatten_params({} if params is None else params)
        try:
            settings = read_config(path)
            settings["params"] = {**flatten_params(settings["params"]), **overrides}
            hooks = cls([*settings.pop("plugins"), *plugins], **settings)
        except ConfigError as error:
            raise ConfigError(f"{os.fspath(path)}: {error}") from error.__cause__
        if not hooks._plugins:
            log.warning("no plugin is active: put `plugins = [...]` above the file's first table", path=path)
        return hooks

    def plugin(self, name: str) -> Any:
        """The active plugin with this entry-point name or, if it has none, this class name."""
        if name not in self._plugins:
            raise ConfigError(f"no active plugin is named {name!r}. {suggest(name, self._plugins)}")
        return self._plugins[name]

    def loop(
        self,
        kind: Kind = "fit",
        *,
        framework: str = "loop",
        native: object = None,
        rank: int | None = None,
        world_size: int | None = None,
        catch_up: Callable[[], None] | None = None,
        reading: Reading | None = None,
        model: Any = None,
        optimizers: Any = (),
        scaler: Any = None,
        total_iterations: int | None = None,
    ) -> Loop:
        """A new run, to use in a `with` statement.

        Name the `model`, its `optimizers` and their GradScaler for plugins that act on training.
        `total_iterations` is the planned length. The other keyword arguments are for adapters: see `Loop`.
        """
        if kind not in get_args(Kind):
            raise ConfigError(f"there is no kind of run {kind!r}. {suggest(str(kind), get_args(Kind))}")
        if reading is None and framework == "loop":
            reading = PLAIN_LOOP
        place, counters, requests, parts = find_place(), Counters(), Requests(), Parts()
        if (
            kind == "fit"
            and not place.connected
            and (world_size or place.world_size) == 1
            and (rank is None or native is not None)
        ):
            warn_of_unjoined_tasks()
        rank = place.rank if rank is None else rank
        world_size = place.world_size if world_size is None else world_size
        if kind == "fit" and world_size > 1:
            self._check_all_ranks()
        queue = EventQueue(Dispatcher(self._manager, rank=rank, strict=self._strict), counters, self._convert)
        live = Live(queue, requests, ArtifactStore(queue), reading)
        run = Run(
            id=os.urandom(16).hex(),
            kind=kind,
            framework=framework,
            rank=rank,
            world_size=world_size,
            total_iterations=total_iterations,
            counters=counters,
            parts=parts,
            live=live,
            native=native,
        )
        # Only training is sure to run on every rank.
        shared = kind == "fit" and place.connected and 1 < world_size == place.world_size
        agreement = Agreement(run, counters, requests, queue.failures, shared=shared)
        life = Life(run, self._memory, counters, queue, agreement)
        loop = Loop(
            life,
            live,
            parts,
            log_every=self._log_every,
            sync_every=self._sync_every,
            average=shared and self._average_metrics,
            catch_up=catch_up,
        )
        loop.name_parts(model, optimizers, scaler)
        return loop

    def read_dataset(
        self,
        source: object,
        *,
        batch_size: int | None = None,
        shuffle: bool = False,
        seed: int = 0,
        columns: Iterable[str] | None = None,
        name: str | None = None,
        **options: Any,
    ) -> Any:
        """A stream of `source`, from the first active plugin that reads its kind."""
        options.update(batch_size=batch_size, shuffle=shuffle, seed=seed, columns=columns, name=name)
        stream = self._manager.hook.read_dataset(source=source, options=ReadOnly(options))
        if stream is None:
            readers = [reader.plugin_name for reader in self._manager.hook.read_dataset.get_hookimpls()]
            fix = f"Asked: {', '.join(readers)}." if readers else 'Add one, as in Hooks(["huggingface"]).'
            shown = f": {redact(os.fspath(source))[:200]!r}" if isinstance(source, str | os.PathLike) else ""
            raise ConfigError(
                f"no active plugin reads a source of type {type(source).__name__}{shown}. {fix}"
            )
        return stream

    def stats(self) -> dict[str, PluginStats]:
        """Each plugin's calls, failures and time on this rank, in the current run or else the last."""
        running = self._memory.running
        return running[0].stats() if running else dict(self._memory.stats)

    def state_dict(self) -> dict[str, Any]:
        """The counters and every plugin's state, as plain data for a checkpoint."""
        if running := self._memory.running:
            running[1].before_save()
        states = {}
        for name, plugin in self._plugins.items():
            if hasattr(plugin, "state_dict"):
                try:
                    states[name] = plain_copy(plugin.state_dict(), f"the state of plugin {name!r}")
                except Exception as error:
                    # The model's checkpoint is worth more than one plugin's part of it.
                    if self._strict or getattr(plugin, "critical", False):
                        raise
                    log.error("plugin state left out of the checkpoint", plugin=name, exc_info=error)
        return pack(self._memory.progress, self._memory.lineage, states)

    def load_state_dict(self, state: Mapping[str, Any], *, model_only: bool = False) -> None:
        """Restore what `state_dict` returned, before a run. It may come from another set of plugins.

        With `model_only`, only plugins that set `part_of_model` get their state, as when the best weights
        are loaded after training. That may be done in a run too.
        """
        progress, lineage, states = unpack(state)
        if model_only:
            for name, plugin in self._plugins.items():
                if name in states and getattr(plugin, "part_of_model", False):
                    plugin.load_state_dict(states[name])
            return
        for name, saved in states.items():
            if hasattr(self._plugins.get(name), "load_state_dict"):
                self._plugins[name].load_state_dict(saved)
            else:
                log.warning("saved state ignored: its plugin is not active", plugin=name)
        if self._memory.running:
            log.warning("state loaded in mid-run: the counters go on as they were; to resume, load it before")
        else:
            self._memory.progress, self._memory.lineage, self._memory.restored = progress, lineage, True

    def _check_all_ranks(self) -> None:
        for hook in (self._manager.hook.on_gradients, self._manager.hook.on_update):
            for implementation in hook.get_hookimpls():
                if not getattr(implementation.plugin, "all_ranks", False):
                    raise ConfigError(
                        f"plugin {implementation.plugin_name!r} has {hook.name}, and on rank 0 alone it "
                        f"would let the ranks' weights drift apart: give it all_ranks = True"
                    )

    def __iter__(self) -> Iterator[str]:
        """The names of the active plugins, in calling order."""
        return iter(self._plugins)

    def __contains__(self, name: str) -> bool:
        """Whether a plugin of this name is active."""
        return name in self._plugins

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_manager": None, "_memory": dataclasses.replace(self._memory, running=None)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._manager = register(self._plugins)

    def __repr__(self) -> str:
        return f"Hooks({list(self._plugins)})"
