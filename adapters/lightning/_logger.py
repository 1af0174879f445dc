"""`HooksLogger` and `HooksCallback`: an attach that can be written in a Trainer's arguments, or in YAML."""

from __future__ import annotations

import importlib
import os
import weakref
from argparse import Namespace
from collections.abc import Callable, Mapping
from importlib.util import find_spec
from typing import Any

from trainhooks import ConfigError, Hooks, require_extra

from .._adapter import Adapter
from . import _internals as internals
from ._adapter import PACKAGES, LightningAdapter, Listening, listener_of
from ._run import Mailbox, run_of

# Each package checks for its own base classes, so these derive from those of all that are installed.
_INSTALLED: Any = [importlib.import_module(name) for top, name in PACKAGES.items() if find_spec(top)]
if not _INSTALLED:
    require_extra("lightning", "lightning")


class _Attachment:
    """An attach that waits for its trainer."""

    def __init__(self, plugins: Any, options: Any, name: str | None, **settings: Any) -> None:
        is_list = not isinstance(plugins, Hooks)
        if options and not is_list:
            raise ConfigError(
                "options go with a list of plugins. For a Hooks, write Hooks(plugins, options=...)"
            )
        self.hooks: Hooks = Hooks(plugins, options=options, name=name) if is_list else plugins
        self.settings = {**settings, "recipe": (list(plugins), options or {}) if is_list else None}

    def attach(self, trainer: Any) -> None:
        """A logger and a callback that were given the same list share one `Hooks`."""
        link = LightningAdapter.link_of(trainer)
        if link and self.settings["recipe"] and link.settings.get("recipe") == self.settings["recipe"]:
            self.hooks = link.hooks
        adapter = LightningAdapter(self.hooks)
        adapter.attach(trainer)
        Adapter.attach(adapter, trainer, **self.settings)  # some are not for users to give


class HooksCallback(Listening, *(package.Callback for package in _INSTALLED)):  # type: ignore[misc]
    """Attaches hooks to the trainer that has it among its `callbacks`.

    Args:
        plugins: A `Hooks`, or a list of plugins.
        options: For a list, the options of each plugin by its name.
        save_at_stop: Where to save a checkpoint when a plugin stops training.
        checkpoint: Where to save when a plugin requests a checkpoint.
    """

    def __init__(
        self,
        plugins: list[Any] | Hooks,
        options: dict[str, dict[str, Any]] | None = None,
        *,
        save_at_stop: str | None = None,
        checkpoint: str | None = None,
    ) -> None:
        self._attachment = _Attachment(
            plugins, options, None, save_at_stop=save_at_stop, checkpoint=checkpoint
        )
        super().__init__(self._attachment.hooks)

    def join(self, trainer: Any) -> None:
        self._attachment.attach(trainer)
        self.hooks = self._attachment.hooks


class HooksLogger(*(package.loggers.Logger for package in _INSTALLED)):  # type: ignore[misc]
    """A logger that attaches hooks to its trainer, and hands them what it is given.

    Args:
        plugins: A `Hooks`, or a list of plugins. With a list, `log_every_n_steps` sets the pace.
        options: For a list, the options of each plugin by its name.
        name: The folder below `save_dir`. With a list, it names the job too.
        version: The folder below that. By default the next free `version_N`.
        save_dir: Where Lightning puts checkpoints and configs. By default the trainer's root folder.
        save_at_stop: Where to save a checkpoint when a plugin stops training.
        checkpoint: Where to save when a plugin requests a checkpoint.
    """

    def __init__(
        self,
        plugins: list[Any] | Hooks,
        options: dict[str, dict[str, Any]] | None = None,
        *,
        name: str | None = None,
        version: int | str | None = None,
        save_dir: str | None = None,
        save_at_stop: str | None = None,
        checkpoint: str | None = None,
    ) -> None:
        super().__init__()
        self._mailbox = Mailbox(sets_pace=not isinstance(plugins, Hooks))
        self._attachment = _Attachment(
            plugins, options, name, save_at_stop=save_at_stop, checkpoint=checkpoint, mailbox=self._mailbox
        )
        self._name = name or "lightning_logs"
        self._version = version
        self._save_dir = save_dir and os.fspath(save_dir)
        self._has_found_trainer = False
        self._trainer: Callable[[], Any] | None = None  # weak
        self._is_after_a_run = False
        self._rank = 0

    @property
    def hooks(self) -> Hooks:
        return self._attachment.hooks

    @property
    def name(self) -> str:
        return self._name

    @property
    def save_dir(self) -> str:
        return self._save_dir or os.getcwd()

    @property
    def root_dir(self) -> str:
        return os.path.join(self.save_dir, self.name)

    @property
    def version(self) -> int | str:
        if self._version is not None:
            return self._version
        return int(_INSTALLED[0].loggers.CSVLogger(self.save_dir, self.name).version)

    @property
    def log_dir(self) -> str:
        version = self.version
        return os.path.join(self.root_dir, version if isinstance(version, str) else f"version_{version}")

    @property
    def experiment(self) -> Any:
        """The first tracker's own client. It is started when you first use it, not when you ask for it."""
        if (trainer := internals.trainer_in_setup()) is not None:
            self._join(trainer)
        return _Experiment(self.hooks)

    def log_graph(self, model: Any, input_array: Any = None) -> None:
        """Lightning calls this before each run. A `HooksCallback` may be there to show the way."""
        if (self._is_after_a_run or not self._has_found_trainer) and listener_of(model.trainer):
            self._join(model.trainer)

    def log_hyperparams(self, params: Any, *args: Any, **kwargs: Any) -> None:
        params = vars(params) if isinstance(params, Namespace) else params
        if isinstance(params, Mapping) and not (self._is_after_a_run or self._loop()):
            self._mailbox.params.update(params)
        else:
            self._log("log_params", params)

    def log_metrics(self, metrics: Mapping[str, Any], step: int | None = None) -> None:
        """Log under the stage in progress. Charts use the run's own counters, so `step` is ignored."""
        if not internals.is_forwarding_logged_values():
            values = {name: value for name, value in metrics.items() if name != "epoch"}
            self._log("log_metrics", values, self._stage(), "summary")

    def log_image(self, name: str, image: Any, stage: str | None = None) -> None:
        """Log a tensor, an array, a PIL image, a matplotlib figure, or the path of an image file."""
        self._log("log_image", name, image, stage or self._stage())

    def log_text(self, name: str, text: str, stage: str | None = None) -> None:
        self._log("log_text", name, text, stage or self._stage())

    def log_table(self, name: str, rows: Any, stage: str | None = None) -> None:
        """Log a list of records, a mapping of columns, or a DataFrame."""
        self._log("log_table", name, rows, stage or self._stage())

    def log_file(self, name: str, path: str | os.PathLike[str], stage: str | None = None) -> None:
        self._log("log_file", name, path, stage or self._stage())

    def save(self) -> None:
        """Events are on disk already."""
        if not self._has_found_trainer:
            raise ConfigError(
                "HooksLogger has not found its trainer, so nothing is logged. Pass it as "
                "Trainer(logger=...), and if you have, add callbacks=[HooksCallback(logger.hooks)]"
            )

    def finalize(self, status: str) -> None:
        self._is_after_a_run = self._has_found_trainer
        if status != "failed":  # an error of ours must not hide that one
            self.save()
        self._deliver_alone()

    def _loop(self) -> Any:
        """The run in progress."""
        run = run_of(self._trainer and self._trainer())
        return run.loop if run and run.is_listening else None

    def _join(self, trainer: Any) -> None:
        self._attachment.attach(trainer)
        self._trainer = weakref.ref(trainer)
        self._has_found_trainer = True
        self._is_after_a_run = False
        self._save_dir = self._save_dir or trainer.default_root_dir
        self._rank = trainer.global_rank
        self._version = self.version

    def _stage(self) -> str:
        trainer = self._trainer and self._trainer()
        return "val" if trainer and trainer.validating else "test" if trainer and trainer.testing else "train"

    def _log(self, method: str, *arguments: Any) -> None:
        if (trainer := self._trainer and self._trainer()) and trainer.sanity_checking:
            return
        self._mailbox.calls.append((method, arguments))
        if loop := self._loop():
            self._mailbox.empty_into(loop)
        elif self._is_after_a_run:
            self._deliver_alone()

    def _deliver_alone(self) -> None:
        """What comes after the trainer's run gets a short one of its own, in the same job."""
        if self._mailbox.calls:
            with self.hooks.loop("validate", framework="lightning", rank=self._rank) as loop:
                self._mailbox.empty_into(loop)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_trainer": None}


class _Experiment:
    def __init__(self, hooks: Hooks) -> None:
        self._hooks = hooks

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or name == "_hooks":
            raise AttributeError(name)
        for plugin in map(self._hooks.plugin, self._hooks):
            if hasattr(type(plugin), "experiment"):
                return getattr(plugin.experiment, name)
        raise AttributeError(
            f"no active plugin has an experiment to give {name!r}: use the logger's own log_image, log_text, "
            f"log_table or log_file, which work with every tracker"
        )


for _package in _INSTALLED:
    # Only for such a logger does `trainer.log_dir` differ between runs, which LightningCLI needs.
    _package.loggers.CSVLogger.register(HooksLogger)
