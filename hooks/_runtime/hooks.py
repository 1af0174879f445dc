"""`Hooks`: a set of active plugins."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Annotated, Any, Self, get_args

from .._loading.config import read_config
from .._loading.registry import register
from .._loading.selection import activate
from .._values.errors import ConfigError, StateError, suggest
from .._values.logging import get_logger
from .._values.metrics import MetricConverter, ReadOnly
from .._values.params import flatten_params
from .._values.secrets import redact
from .._values.state import plain_copy
from ..specs import Kind
from ..support import Count, Rule, checked
from .dispatch import Dispatcher, PluginStats, is_critical, runs_on_all_ranks
from .loop import Loop
from .queue import EventQueue
from .ranks import find_place, warn_of_unjoined_tasks
from .reading import PLAIN_LOOP, Reading
from .resume.bookmark import Bookmark
from .run import Run
from .saved import pack, unpack
from .state import RunState, weakly

JobName = Annotated[str, Rule(lambda name: 0 < len(name) <= 200, "text of 1 to 200 characters")]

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
        exact_resume: Whether a resume puts the data and the random generators back where they were.
    """

    @checked
    def __init__(
        self,
        plugins: Any = (),
        *,
        params: object = None,
        log_every: Count = 1,
        strict: bool = False,
        sync_every: Count = 20,
        options: Any = None,
        environment: bool = True,
        name: JobName | None = None,
        average_metrics: bool = False,
        exact_resume: bool = True,
    ) -> None:
        self._log_every = log_every
        self._sync_every = sync_every
        self._strict = strict
        self._name = name and redact(name)
        self._average_metrics = average_metrics
        self._exact_resume = exact_resume
        self._params: Mapping[str, Any] = flatten_params({} if params is None else params)
        self._plugins = activate(plugins, options or {}, environment=environment)
        self._stateful: Mapping[str, Any] = {
            name: plugin for name, plugin in self._plugins.items() if hasattr(plugin, "state_dict")
        }
        self._manager = register(self._plugins)
        self._converters = {vectors: MetricConverter(vectors=vectors) for vectors in (False, True)}
        self._state = RunState()  # of the current run, or else of the last run or load
        self._before_save: Callable[[], None] | None = None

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
        note: Callable[[], Any] | None = None,
        reading: Reading | None = None,
        model: Any = None,
        optimizers: Any = (),
        scaler: Any = None,
        total_iterations: int | None = None,
    ) -> Loop:
        """A new run, to use in a `with` statement.

        Name the `model`, its `optimizers` and their GradScaler for plugins that act on training.
        `total_iterations` is the planned length. The other arguments are for adapters: see `Reporter`.
        """
        if kind not in get_args(Kind):
            raise ConfigError(f"there is no kind of run {kind!r}. {suggest(str(kind), get_args(Kind))}")
        place = find_place()
        run_id = os.urandom(16).hex()
        state = RunState(
            id=run_id,
            kind=kind,
            framework=framework,
            rank=place.rank if rank is None else rank,
            world_size=place.world_size if world_size is None else world_size,
            job_id=run_id,
            name=self._name,
            total_iterations=total_iterations,
            native=weakly(native),
            reading=reading or (PLAIN_LOOP if framework == "loop" else Reading()),
        )
        if kind == "fit" and state.world_size > 1:
            self._check_all_ranks()
            # Only training is sure to run on every rank.
            state.shared = place.connected and state.world_size == place.world_size
        elif kind == "fit" and not place.connected and (rank is None or native is not None):
            warn_of_unjoined_tasks()
        dispatcher = Dispatcher(self._manager, rank=state.rank, strict=self._strict)
        # What a framework's step returns may hold a prediction for each row, which is no vector of metrics.
        queue = EventQueue(dispatcher, state, self._converters[True], self._converters[framework == "loop"])
        bookmark = Bookmark(state, self._exact_resume, note, self._per_rank_states)
        loop = Loop(self, state, queue, bookmark, catch_up)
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
        return Run(self._state).stats()

    def state_dict(self) -> dict[str, Any]:
        """The counters, the place in the data, the generators and every plugin's state, as plain data.

        It never waits for other ranks, so one rank may call it alone.
        """
        if self._before_save:
            self._before_save()
        state = self._state
        if not state.stop_saves:
            raise StateError(f"the weights are spoiled, so keep the last checkpoint: {state.stop_reason}")
        rank = state.rank if state.id else find_place().rank
        states = self._states_of(
            lambda plugin: not getattr(plugin, "per_rank", False) and (runs_on_all_ranks(plugin) or not rank)
        )
        rank_0_only = {
            name: saved
            for name, saved in states.items()
            if state.world_size > 1 and not runs_on_all_ranks(self._plugins[name])
        }
        standing = state.bookmark.standing() if state.bookmark else state.standing
        return pack(standing, states, None if rank else rank_0_only)

    def load_state_dict(self, state: Mapping[str, Any], *, model_only: bool = False) -> None:
        """Restore what `state_dict` returned, before a run. It may come from another set of plugins.

        With `model_only`, only plugins that set `part_of_model` get their state, as when the best weights
        are loaded after training. That may be done in a run too.
        """
        standing, states = unpack(state)
        rank = find_place().rank
        for part in standing.ranks:
            if part.rank == rank:
                states |= plain_copy(part.plugins, "plugins")
        for name, saved in states.items():
            plugin = self._stateful.get(name)
            if plugin is not None and (not model_only or getattr(plugin, "part_of_model", False)):
                plugin.load_state_dict(saved)
            elif not model_only:
                log.warning("saved state ignored: its plugin is not active", plugin=name)
        if model_only:
            return
        if self._state.queue:
            log.warning("state loaded in mid-run: the counters go on as they were; to resume, load it before")
        else:
            self._state = RunState(standing=standing, loaded=True, stats=self._state.stats)

    def _per_rank_states(self) -> dict[str, Any]:
        return self._states_of(lambda plugin: getattr(plugin, "per_rank", False))

    def _states_of(self, is_wanted: Callable[[Any], bool]) -> dict[str, Any]:
        states = {}
        for name, plugin in self._stateful.items():
            try:
                if is_wanted(plugin):
                    states[name] = plain_copy(plugin.state_dict(), f"the state of plugin {name!r}")
            except Exception as error:
                # The model's checkpoint is worth more than one plugin's part of it.
                if self._strict or is_critical(self._manager, plugin):
                    raise
                log.error("plugin state left out of the checkpoint", plugin=name, exc_info=error)
        return states

    def _check_all_ranks(self) -> None:
        for hook in (self._manager.hook.on_gradients, self._manager.hook.on_update):
            for implementation in hook.get_hookimpls():
                if not runs_on_all_ranks(implementation.plugin):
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
        return {**vars(self), "_manager": None, "_before_save": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._manager = register(self._plugins)

    def __repr__(self) -> str:
        return f"Hooks({list(self._plugins)})"
