"""Gives a run to the W&B SDK. Runs in the helper."""

from __future__ import annotations

import errno
import os
import re
import shutil
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

from trainhooks import Charts, ConfigError, Run, Sender, get_logger, hookimpl
from trainhooks.specs import Scope, Status
from trainhooks.support import describe

from ._media import media_of, save_again, save_file

# The SDK would describe the helper, and ask a cloud's metadata address. The user's own settings win.
_QUIET = {
    "WANDB_SILENT": "true",
    "WANDB_CONSOLE": "off",
    "WANDB_ERROR_REPORTING": "false",
    "WANDB_DISABLE_CODE": "true",
    "WANDB_DISABLE_GIT": "true",
    "WANDB__DISABLE_META": "true",
    "WANDB__DISABLE_STATS": "true",
    "WANDB__DISABLE_MACHINE_INFO": "true",
    "WANDB__SAVE_REQUIREMENTS": "false",
}
_CUT_OFF = (
    "HandleAbandonedError",
    "MailboxClosedError",
)  # the SDK's errors for a request that its process left
_EXIT_CODES = {"completed": 0, "stopped": 0, "failed": 1, "interrupted": 255}

log = get_logger("wandb")


class WandBSender(Sender):
    """The SDK never says what has arrived. So nothing counts as delivered before the end.

    A second helper starts over. Online it skips the rows that the server has, which it knows by their
    numbers. Offline it replaces the first one's folder.
    """

    is_remote = False  # the SDK uploads on its own

    def __init__(self, **options: Any) -> None:
        os.environ.update(_QUIET | dict(os.environ))
        os.environ.pop("WANDB_SERVICE", None)  # that would be the training process's, and end with it
        if "mode" in options:
            os.environ["WANDB_MODE"] = options["mode"]
        self._environment = dict(os.environ)
        super().__init__(**options)
        self._params = self.outbox(
            lambda items: self._run.config.update(dict(items), allow_val_change=True), 1_000
        )
        self._rows = self.outbox(lambda items: self._log(*items[0]), 1)
        self._count = 0

    @hookimpl
    def on_run_start(self, run: Run) -> None:
        import wandb

        line = self.line(self.options["job"])
        self._newer_status = line.newer_status
        self._number_key = f"_trainhooks_{run.id[:8]}"
        claim = f"trainhooks-{run.id}"
        root = Path(self.options["directory"])
        for key in filter(None, (line.key, line.supersedes)):
            _remove_unfinished(root.glob(f"*wandb/offline-run-*-{key}*"), claim if key == line.key else None)
        earlier_attempts = [found.parent for found in root.glob(f"*wandb/run-*-{line.key}*/{claim}")]
        try:
            if line.supersedes:
                old = self._open(line.supersedes)
                old.tags = (*(old.tags or ()), "superseded")
                old.summary["superseded_by"] = line.key
                old.finish(_EXIT_CODES["interrupted"])
            self._run = self._open(line.key)
            self._on_server = self._rows_on_server()
        except Exception as error:
            wandb.teardown()  # else the next attempt finds the id in use
            os.environ.update(self._environment)  # that has removed the API key
            is_mistake = isinstance(error, wandb.errors.UsageError | wandb.errors.AuthenticationError)
            if is_mistake or re.search(r"error 40[0134]\b", str(error)):
                raise ConfigError(f"W&B refused the run; check the API key and the entity: {error}") from None
            raise
        self._claim = Path(self._run.sync_dir, claim)
        self._claim.touch()
        for folder in earlier_attempts if self._on_server else ():
            save_again(self._run, folder / "files")
        # W&B's own step counts our rows. It could not go back, as for the test of an earlier checkpoint.
        self._run.define_metric("*", step_metric=self.axis)
        if not self._run.offline:
            log.info("run is live", url=self._run.url)

    @hookimpl
    def on_params(self, params: Mapping[str, Any]) -> None:
        for name, value in params.items():
            self._params.add(name, (name, value))

    def add_metrics(self, metrics: Mapping[str, float], at: Charts.Moment, scope: Scope) -> None:
        self._add_row(", ".join(metrics)[:200], lambda: metrics, at)

    def add_artifact(self, name: str, kind: str, path: str, at: Charts.Moment) -> None:
        def values() -> dict[str, Any]:
            media = media_of(kind, Path(path))
            return {name: save_file(self._run, name, Path(path), at) if media is None else media}

        self._add_row(name, values, at)

    def refusal(self, error: Exception) -> str | None:
        """The SDK checks its input at once, and talks to the server later."""
        self._restart_if_cut_off(error)
        if isinstance(error, OSError):
            return error.strerror if error.errno in (errno.ENOENT, errno.ENAMETOOLONG) else None
        return (
            describe(error)
            if isinstance(error, ValueError | TypeError | AssertionError | OverflowError)
            else None
        )

    def flush(self) -> bool:
        if self._run.offline and not self._claim.exists():
            raise ConfigError(f"the run's folder {self._claim.parent} was deleted")
        super().flush()
        return False

    @hookimpl
    def on_run_end(self, run: Run, status: Status, error: BaseException | None) -> None:
        super().on_run_end(run, status, error)
        try:
            if not self._newer_status:
                self._run.summary[f"{run.kind}/status"] = status
            self._run.finish(_EXIT_CODES[self._newer_status or status])
        except Exception as failure:  # a second call would return as if all were well
            self._restart_if_cut_off(failure)
            raise ConfigError(f"the SDK did not finish the run: {failure}") from None
        if self._run.offline:
            log.info("run written; send it with `wandb sync`", path=self._run.sync_dir)
        else:
            _check_uploads(Path(self._run.settings.log_internal))

    def _restart_if_cut_off(self, error: Exception) -> None:
        """The SDK's own process ends at a SIGTERM to the whole job. The next helper starts another."""
        if isinstance(error, ConnectionError) or type(error).__name__ in _CUT_OFF:
            self.restart()

    def _open(self, key: str) -> Any:
        import wandb

        settings = wandb.setup().settings  # from the environment and W&B's own files
        has_key = wandb.login(prompt=False, verify=False)
        options = self.options
        if options.get("mode") == "online" and not has_key:
            raise wandb.errors.UsageError("there is no API key: set WANDB_API_KEY, or run `wandb login`")
        return wandb.init(
            id=key,
            resume="allow",
            reinit="finish_previous",
            mode=options.get("mode") or ("online" if has_key and settings.mode == "online" else "offline"),
            dir=options["directory"],
            project=options.get("project") or settings.project or "uncategorized",
            # By default, the button would interrupt the helper.
            settings={"stop_fn": lambda: log.warning("W&B's stop button does not reach the training")},
            entity=options.get("entity"),
            name=str(options.get("name", "")) or None,
            tags=options["tags"] or None,
        )

    def _rows_on_server(self) -> int:
        import wandb

        key = self._number_key
        if self._run.offline or self._run.summary.get(key) is None:
            return 0
        # The summary is sent ahead of its rows, so only they are proof.
        rows = wandb.Api().run(self._run.path).history(samples=10_000, keys=[key], pandas=False)
        return int(max((row[key] for row in rows), default=0))

    def _add_row(self, name: str, values: Callable[[], Mapping[str, Any]], at: Charts.Moment) -> None:
        self._count += 1
        if self._count > self._on_server:
            self._rows.add(name, (values, at, self._count))

    def _log(self, values: Callable[[], Mapping[str, Any]], at: Charts.Moment, number: int) -> None:
        row = {"epoch": at.epoch, **values()}
        if self.axis in row:  # a metric of the user's
            row[f"{self.axis}_"] = row[self.axis]
        self._run.log({**row, self.axis: at.step, "_timestamp": at.time, self._number_key: number})


def _remove_unfinished(folders: Iterable[Path], claim: str | None) -> None:
    """An earlier attempt's, and any that a kill left empty and unclaimed, at which `wandb sync` stops."""
    for folder in list(folders):
        claims = [path.name for path in folder.glob("trainhooks-*")]
        if claim in claims or not (claims or any(path.stat().st_size for path in folder.glob("*.wandb"))):
            shutil.rmtree(folder)


def _check_uploads(sdk_log: Path) -> None:
    """After an answer that it does not retry, the SDK drops rows or a file. Only its own log tells."""
    text = sdk_log.read_text("utf-8", "replace") if sdk_log.exists() else ""
    failures = re.findall(r'filestream: fatal error: ([^"]*)', text)
    for error, name in re.findall(r'"ERROR","msg":"(.*?)","task":".*? Name: (.*?), Url', text):
        if refusal := re.search(r"status: 4(00|13|15|22)", error):
            log.warning(f"{name!r} was refused ({refusal[0]}). What is refused stays in the journal only")
        else:
            failures.append(name)
    if failures:
        raise ConfigError(f"the SDK gave up uploading: {', '.join(failures[:3])}")
