"""`Comet`, as the training process sees it: options, the experiment's identity, and the SDK on request."""

from __future__ import annotations

import contextlib
import os
import re
import sys
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from typing import Annotated, Any, Literal

from trainhooks import ConfigError, Run, Tracker, find_place, get_logger, hookimpl, require_extra
from trainhooks.specs import Status
from trainhooks.support import Rule, Whole, check_options, checked

from . import _sdk
from ._early import EarlyExperiment
from ._offline import OfflineSender
from ._online import OnlineSender
from ._sender import NAME_PARAM
from ._settings import as_bool, options_in, read_settings

_KEY = Rule(
    re.compile(r"[A-Za-z0-9]{32,50}").fullmatch, "32 to 50 letters and digits, as in the experiment's address"
)
START_SECONDS = 10.0
_OURS = {"name": "experiment_name", "tags": "tags", "offline_directory": "save_dir"}

log = get_logger("comet")


class Comet(Tracker):
    """Logs params and metrics to one Comet experiment for each job. The SDK runs in a helper process.

    Args:
        api_key: For logging online. By default from `COMET_API_KEY` or Comet's config file.
        save_dir: Where offline archives go, and the journals, in its folder `journals`.
        workspace: The workspace of a new experiment.
        project_name: The project of a new experiment.
        experiment_name: The experiment's name.
        experiment_key: The experiment to create or continue: 32 to 50 letters and digits.
        tags: The experiment's tags.
        online: By default, true if there is an API key.
        sdk_options: Arguments for `comet_ml.ExperimentConfig`.
        rate_limit: The most metric values to send in a minute; 0 for no limit.
        stage_prefix: Whether a name is `stage/name`, or stays as it was logged.
        axis: Whether charts count batches (`iteration`) or updates (`step`).
        rewind: After a resume from behind the last logged point, `keep` the run or `fork` a new one.
            `auto` forks only if the repeated values differ.
        deadline: How many seconds the end of a run waits for delivery.
        rest_api_key: No longer needed, and ignored.
    """

    job_option = "experiment_key"
    name_option = "experiment_name"

    @checked
    def __init__(
        self,
        *,
        api_key: str | None = None,
        save_dir: str | os.PathLike[str] | None = None,
        workspace: str | None = None,
        project_name: str | None = None,
        experiment_name: str | float | None = None,
        experiment_key: Annotated[str, _KEY] | None = None,
        tags: Sequence[str | float] | None = None,
        online: bool | None = None,
        sdk_options: Mapping[str, Any] | None = None,
        rate_limit: Whole = 12_000,
        stage_prefix: bool = True,
        axis: Literal["iteration", "step"] = "iteration",
        rewind: Literal["auto", "keep", "fork"] = "auto",
        deadline: float = 30.0,
        rest_api_key: str | None = None,
    ) -> None:
        options = self.collect(locals(), **options_in(read_settings()))
        require_extra("comet", "comet_ml")
        check_options("Comet, by Comet's own settings", Comet, options)
        if options.pop("rest_api_key", None):
            log.warning("rest_api_key is no longer needed, since Comet takes the API key for all: remove it")
        _choose_mode(options)
        options["tags"] = [str(tag) for tag in options["tags"]]
        options["sdk_options"] = dict(sdk_options or {})
        for name in options["sdk_options"].keys() & _OURS.keys():
            raise ConfigError(f"{name!r} does not go in sdk_options: write Comet({_OURS[name]}=...)")
        if "save_dir" in options:
            options["save_dir"] = os.path.abspath(os.path.expanduser(options["save_dir"]))
        super().__init__(
            OnlineSender if options["online"] else OfflineSender,
            options,
            directory=os.path.join(options["save_dir"], "journals")
            if "save_dir" in options
            else ".trainhooks",
            start_timeout=START_SECONDS if options["online"] or sdk_options else 0.0,
        )
        self.is_disabled = options["sdk_options"].get(
            "disabled", as_bool(read_settings().get("COMET_AUTO_LOG_DISABLE"))
        )
        # Only rank 0 logs, but every rank should know the key, and its own rank.
        self.all_ranks = True
        self._end_seconds = deadline
        self._run: Run | None = None
        self._rank: int | None = None
        self._experiment: Any = None
        self._experiment_at: tuple[int, int] | None = None
        self._early: EarlyExperiment | None = None
        self.name = options.get("experiment_name")

    @property
    def mode(self) -> Literal["online", "offline"]:
        return "online" if self.options["online"] else "offline"

    @property
    def version(self) -> str:
        """The experiment's key. After a fork it is the new experiment's."""
        return self.key

    @property
    def save_dir(self) -> str | None:
        """Where offline archives go."""
        return self.options.get("save_dir")

    @property
    def name(self) -> str | None:
        """The experiment's name. A new one reaches Comet with the current run, or else the next."""
        return self.options.get("experiment_name") or self._hooks_name

    @name.setter
    def name(self, name: str | None) -> None:
        self.options.pop("experiment_name", None)
        if name is not None:
            self.options["experiment_name"] = str(name)  # YAML reads `2024` as a number
            if self._run:
                self.on_params(self._run, {NAME_PARAM: str(name)})

    @property
    def experiment(self) -> Any:
        """An SDK experiment on the same key, open until a run ends. Off rank 0 it is a disabled one.

        It stands at the run's current step. What it logs outside a run waits for the next one. Using it
        imports the SDK into this process.
        """
        if self._run or not self._is_logging():
            return self._open_experiment()
        self._early = self._early or EarlyExperiment(
            self._open_experiment, lambda folder: self._start_sdk(folder, online=False), self._hand_over
        )
        return self._early

    def options_for_helper(self) -> dict[str, Any]:
        options = super().options_for_helper()
        if options["sdk_options"].get("log_code") is True:
            script = getattr(sys.modules["__main__"], "__file__", None)
            options["sdk_options"] = {
                **options["sdk_options"],
                "log_code": bool(script) and os.path.abspath(str(script)),
            }
        return options

    @hookimpl
    def on_run_start(self, run: Run) -> None:
        super().on_run_start(run)
        self._run = run
        self._rank = run.rank
        self._hand_over()

    @hookimpl
    def on_run_end(self, run: Run, status: Status, error: BaseException | None) -> None:
        self._run = None
        with self._ending_experiment():
            super().on_run_end(run, status, error)

    def _open_experiment(self) -> Any:
        experiment = self._experiment
        if experiment is None or experiment.ended or experiment.get_key() != self.key:
            with self._ending_experiment():
                pass
            self._experiment = self._start_sdk(self.save_dir, online=self.options["online"])
            self._experiment_at = None
        if run := self._run:
            at = run.step if self.options["axis"] == "step" else run.iteration, run.epoch
            if at != self._experiment_at:  # a step that the user has set stands until training moves on
                self._experiment_at = at
                self._experiment.set_step(at[0])
                self._experiment.set_epoch(at[1])
        return self._experiment

    def _start_sdk(self, directory: str | None, *, online: bool) -> Any:
        config = {
            **self.options["sdk_options"],
            "log_code": False,
            "name": self.name,
            "tags": self.options["tags"],
        }
        if directory:
            os.makedirs(directory, exist_ok=True)
        return _sdk.start_experiment(
            {**config, "offline_directory": directory, "disabled": not self._is_logging()},
            api_key=self.options["api_key"] if online else None,
            experiment_key=self.key,
            online=online and self._is_logging(),
            workspace=self.options.get("workspace"),
            project_name=self.options.get("project_name"),
        )

    def _is_logging(self) -> bool:
        return not self.is_disabled and (find_place().is_first if self._rank is None else self._rank == 0)

    def _hand_over(self) -> None:
        early = self._early
        self._early = None
        if early:
            early._hand_over(self.key, self.save_dir or ".trainhooks", self.options.get("api_key"))

    @contextlib.contextmanager
    def _ending_experiment(self) -> Iterator[None]:
        """End it on a thread, within the same deadline: if the server hangs, the SDK waits for minutes."""
        experiment = self._experiment
        self._experiment = None
        if experiment is None:
            yield
            return
        limit = time.monotonic() + self._end_seconds
        ending = threading.Thread(target=experiment.end, name="trainhooks-comet-end", daemon=True)
        ending.start()
        try:
            yield
        finally:
            ending.join(max(limit - time.monotonic(), 0))
            if ending.is_alive():
                log.warning("the Comet SDK is still sending what was logged through `experiment`")

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), **dict.fromkeys(("_run", "_rank", "_experiment", "_early"))}


def _choose_mode(options: dict[str, Any]) -> None:
    """Settles `online`. Only a plugin that is online keeps the API key."""
    api_key = options.pop("api_key", "").strip()
    if "online" not in options and not (api_key or "save_dir" in options):
        raise ConfigError(
            "Comet needs an API key to log online (api_key, COMET_API_KEY or .comet.config), "
            'or a folder to log offline, as in Comet(save_dir="runs")'
        )
    if options.setdefault("online", bool(api_key)):
        if not api_key:
            raise ConfigError(
                "Comet needs an API key to log online: set api_key, COMET_API_KEY or .comet.config"
            )
        options["api_key"] = api_key
    elif "save_dir" not in options:
        raise ConfigError('Comet needs a folder to log offline: add save_dir="runs"')
