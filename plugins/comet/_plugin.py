"""`Comet`, as the training process sees it: options, the experiment's identity, and the SDK on request."""

from __future__ import annotations

import contextlib
import os
import re
import sys
import threading
import time
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any, Literal

from trainhooks import Charts, ConfigError, Relay, Run, find_place, get_logger, hookimpl, require_extra
from trainhooks.specs import Status

from . import _sdk
from ._early import EarlyExperiment, is_in_setup
from ._offline import OfflineSender
from ._online import OnlineSender
from ._sender import NAME_PARAM
from ._settings import as_bool, read_settings

START_SECONDS = 10.0
_OURS = {"name": "experiment_name", "tags": "tags", "offline_directory": "save_dir"}

log = get_logger("comet")


class Comet(Relay):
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
        deadline: How many seconds the end of a run waits for delivery.
        rest_api_key: No longer needed, and ignored.
    """

    def __init__(
        self,
        *,
        api_key: str | None = None,
        save_dir: str | os.PathLike[str] | None = None,
        workspace: str | None = None,
        project_name: str | None = None,
        experiment_name: str | None = None,
        experiment_key: str | None = None,
        tags: Sequence[str] | None = None,
        online: bool | None = None,
        sdk_options: Mapping[str, Any] | None = None,
        rate_limit: int = 12_000,
        stage_prefix: bool = True,
        axis: Literal["iteration", "step"] = "iteration",
        rewind: Literal["keep", "fork"] = "keep",
        deadline: float = 30.0,
        rest_api_key: str | None = None,
    ) -> None:
        require_extra("comet", "comet_ml")
        settings = read_settings()
        if rest_api_key is not None:
            log.warning("rest_api_key is no longer needed, since Comet takes the API key for all: remove it")
        _check_types(
            api_key=(api_key, str, "text"),
            save_dir=(save_dir, str | os.PathLike, "a path"),
            workspace=(workspace, str, "text"),
            project_name=(project_name, str, "text"),
            experiment_key=(experiment_key, str, "text"),
            online=(online, bool, "true or false"),
            sdk_options=(sdk_options, Mapping, "a mapping"),
        )
        if type(rate_limit) is not int or rate_limit < 0:
            raise ConfigError(f"'rate_limit' must be a whole number of 0 or more, not {rate_limit!r}")
        self._api_key = (api_key or "").strip() or settings.get("COMET_API_KEY")
        save_dir = save_dir or settings.get("COMET_OFFLINE_DIRECTORY")
        self._save_dir = os.path.abspath(os.path.expanduser(save_dir)) if save_dir else None
        self._online = self._choose_mode(
            as_bool(settings.get("COMET_START_ONLINE")) if online is None else online
        )
        self._where = {
            "workspace": workspace or settings.get("COMET_WORKSPACE"),
            "project_name": project_name or settings.get("COMET_PROJECT_NAME"),
        }
        self._tags = _checked_tags(tags, settings.get("COMET_START_EXPERIMENT_TAGS", ""))
        self._sdk_options = _checked_sdk_options(sdk_options or {})
        self._disabled = self._sdk_options.get("disabled", as_bool(settings.get("COMET_AUTO_LOG_DISABLE")))
        self._rate_limit, self._end_seconds = rate_limit, deadline
        self._run: Run | None = None
        self._rank: int | None = None
        self._charts = Charts(stage_prefix=stage_prefix, axis=axis, rewind=rewind)
        self._experiment: Any = None
        self._experiment_at: tuple[int, int] | None = None
        self._early: EarlyExperiment | None = None
        self._hooks_name: str | None = None
        self._followed_job: str | None = None
        self.name = experiment_name or settings.get("COMET_START_EXPERIMENT_NAME")
        super().__init__(
            OnlineSender if self._online else OfflineSender,
            directory=os.path.join(self._save_dir, "journals") if self._save_dir else ".trainhooks",
            deadline=deadline,
            start_timeout=START_SECONDS if self._online or self._sdk_options else 0.0,
            job=_checked_key(experiment_key or settings.get("COMET_EXPERIMENT_KEY")),
        )
        # Only rank 0 logs, but every rank should know the key, and its own rank.
        self.all_ranks = True

    @property
    def mode(self) -> Literal["online", "offline"]:
        return "online" if self._online else "offline"

    @property
    def version(self) -> str:
        """The experiment's key. A fork has its own, which is known once its run has started."""
        return self._charts.line(self.job).key if self._followed_job == self.job else self.job

    @property
    def save_dir(self) -> str | None:
        """Where offline archives go."""
        return self._save_dir

    @property
    def name(self) -> str | None:
        """The experiment's name. A new one reaches Comet with the current run, or else the next."""
        return self._name or self._hooks_name

    @name.setter
    def name(self, name: str | None) -> None:
        _check_types(experiment_name=(name, str | int | float, "text"))
        self._name = name = None if name is None else str(name)  # YAML reads `2024` as a number
        if name and self._run:
            self.on_params(self._run, {NAME_PARAM: name})

    @property
    def experiment(self) -> Any:
        """An SDK experiment on the same key, open until a run ends. Off rank 0 it is a disabled one.

        It stands at the run's current step. Asking for it imports the SDK into this process.
        """
        if self._run is None and self._is_logging() and is_in_setup():
            self._early = self._early or EarlyExperiment(
                self._open_experiment, lambda folder: self._start_sdk(folder, online=False), self._hand_over
            )
            return self._early
        return self._open_experiment()

    def _open_experiment(self) -> Any:
        experiment = self._experiment
        if experiment is None or experiment.ended or experiment.get_key() != self.version:
            with self._ending_experiment():
                pass
            self._experiment = self._start_sdk(self._save_dir, online=self._online)
            self._experiment_at = None
        self._follow_run()
        return self._experiment

    def _follow_run(self) -> None:
        """A step that the user has set stands until training moves on."""
        if self._run and (at := self._charts.moment(self._run)[:2]) != self._experiment_at:
            self._experiment_at = at
            self._experiment.set_step(at[0])
            self._experiment.set_epoch(at[1])

    def _start_sdk(self, directory: str | None, *, online: bool) -> Any:
        options = {**self._sdk_options, "log_code": False, "name": self.name, "tags": self._tags}
        if not self._is_logging():
            options["disabled"] = True
        if directory:
            os.makedirs(directory, exist_ok=True)
        return _sdk.start_experiment(
            {**options, "offline_directory": directory},
            api_key=self._api_key if online else None,
            experiment_key=self.version,
            online=online and not options.get("disabled"),
            **self._where,
        )

    def _is_logging(self) -> bool:
        return not self._disabled and (find_place().is_first if self._rank is None else self._rank == 0)

    def _hand_over(self) -> None:
        early, self._early = self._early, None
        if early:
            api_key = self._api_key if self._online else None
            early._hand_over(self.version, self._save_dir or ".trainhooks", api_key)

    def options_for_helper(self) -> dict[str, Any]:
        # The key is settled by now, and the upload must not come after the helper has said "running".
        self._hand_over()
        sdk_options = dict(self._sdk_options)
        if sdk_options.get("log_code") is True:
            script = getattr(sys.modules["__main__"], "__file__", None)
            sdk_options["log_code"] = os.path.abspath(script) if script else False
        optional = {
            **self._where,
            "experiment_name": self.name,
            "tags": self._tags,
            "sdk_options": sdk_options,
        }
        by_mode: dict[str, Any] = {"api_key": self._api_key, "rate_limit": self._rate_limit}
        return {
            "experiment_key": self.job,
            "online": self._online,
            **self._charts.options,
            **(by_mode if self._online else {"save_dir": self._save_dir}),
            **{name: value for name, value in optional.items() if value},
        }

    @hookimpl
    def on_run_start(self, run: Run) -> None:
        self._hooks_name = run.name
        if not self._disabled:
            super().on_run_start(run)
        self._run, self._rank = run, run.rank
        if self._charts.rewind == "fork":
            self._charts.follow(self.path)
            self._followed_job = self.job
        if self._experiment is not None and not self._experiment.ended and self._is_logging():
            if self._experiment.get_key() == self.version:
                self._follow_run()
            else:
                log.warning(
                    "`experiment` was read before this run had its key, so what it logged is in another "
                    "experiment: read it in `setup`, or during the run",
                    other=self._experiment.get_key(),
                )

    @hookimpl
    def on_run_end(self, run: Run, status: Status, error: BaseException | None) -> None:
        self._run = None
        with self._ending_experiment():
            super().on_run_end(run, status, error)

    @contextlib.contextmanager
    def _ending_experiment(self) -> Iterator[None]:
        """End it on a thread, within the same deadline: if the server hangs, the SDK waits for minutes."""
        experiment, self._experiment = self._experiment, None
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

    def _choose_mode(self, online: bool | None) -> bool:
        if online is None and not (self._api_key or self._save_dir):
            raise ConfigError(
                "Comet needs an API key to log online (api_key, COMET_API_KEY or .comet.config), "
                'or a folder to log offline, as in Comet(save_dir="runs")'
            )
        if online and not self._api_key:
            raise ConfigError(
                "Comet needs an API key to log online: set api_key, COMET_API_KEY or .comet.config"
            )
        if online is False and not self._save_dir:
            raise ConfigError('Comet needs a folder to log offline: add save_dir="runs"')
        return bool(self._api_key) if online is None else online

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), **dict.fromkeys(("_run", "_rank", "_experiment", "_early"))}


def _check_types(**options: tuple[object, Any, str]) -> None:
    for name, (value, kind, wanted) in options.items():
        if value is not None and not isinstance(value, kind):
            raise ConfigError(f"Comet's {name!r} must be {wanted}, not {type(value).__name__}")


def _checked_key(key: str | None) -> str | None:
    if key is not None and not re.fullmatch(r"[A-Za-z0-9]{32,50}", key):
        raise ConfigError(
            "experiment_key (or COMET_EXPERIMENT_KEY) must be 32 to 50 letters and digits: "
            "copy it from the experiment's address, or leave it out"
        )
    return key


def _checked_tags(tags: Sequence[str] | None, configured: str) -> list[str]:
    if tags is None:
        return [tag.strip() for tag in configured.split(",") if tag.strip()]
    is_list = isinstance(tags, Collection) and not isinstance(tags, str | bytes | Mapping)
    if not is_list or not all(isinstance(tag, str | int | float) for tag in tags):
        raise ConfigError("Comet's 'tags' must be a list of text, as in tags=[\"baseline\"]")
    return [str(tag) for tag in tags]


def _checked_sdk_options(options: Mapping[str, Any]) -> dict[str, Any]:
    for name in options.keys() & _OURS.keys():
        raise ConfigError(f"{name!r} does not go in sdk_options: write Comet({_OURS[name]}=...)")
    return dict(options)
