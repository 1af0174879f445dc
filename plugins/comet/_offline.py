"""Streams a run into an archive that `comet upload` accepts. Runs in the helper."""

from __future__ import annotations

import contextlib
import json
import os
import shutil
import tempfile
import zipfile
from collections.abc import Iterator
from datetime import UTC, datetime
from pathlib import Path

from trainhooks import ConfigError, Run, get_logger, hookimpl
from trainhooks.specs import Status

from . import _wire
from ._sender import SUPERSEDED_BY, SUPERSEDED_TAG, CometSender, milliseconds
from ._wire import Asset, Point

log = get_logger("comet")


class OfflineSender(CometSender):
    """The SDK's own offline experiment queues in memory, and falls behind a fast loop without bound."""

    is_remote = False

    @hookimpl
    def on_run_start(self, run: Run) -> None:
        super().on_run_start(run)
        if self.place.supersedes:
            self._supersede(self.place.supersedes, run)
        self._directory = Path(self.options["save_dir"])
        self._started = milliseconds(run)
        # Named by the run: a resume adds an archive, and a second delivery of one run replaces its own.
        suffix = run.id[:8] + self.options.get("suffix", "")
        self._path = self._directory / archive_name(self.place.key, run.time, suffix)
        self._unfinished = self._path.with_suffix(".part")
        with self._writing():
            self._directory.mkdir(parents=True, exist_ok=True)
            self._archive = zipfile.ZipFile(self._unfinished, "w", zipfile.ZIP_DEFLATED, compresslevel=1)
            # A zip takes one file at a time, so the messages wait beside it while assets go in.
            self._messages = tempfile.TemporaryFile(dir=self._directory)  # noqa: SIM115
            self._messages.writelines(self._gather() if self.sdk_options else [])

    def send_other(self, name: str, value: object) -> None:
        self._messages.write(_wire.other_line(name, value))

    def send_params(self, points: list[Point]) -> None:
        self._messages.writelines(map(_wire.param_line, points))

    def send_metrics(self, points: list[Point]) -> None:
        self._messages.writelines(map(_wire.metric_line, points))

    def send_asset(self, asset: Asset) -> None:
        self._archive.write(asset.path, asset.id)
        self._messages.write(_wire.asset_line(asset))

    def flush(self) -> bool:
        with self._writing():
            super().flush()
            self._unfinished.stat()  # its folder may have been deleted
        return False  # an archive is of no use until it is closed

    @hookimpl
    def on_run_end(self, run: Run, status: Status, error: BaseException | None) -> None:
        crash = self.note_end(run, status, error)
        super().on_run_end(run, status, error)
        self._close(run, crash)

    def _supersede(self, key: str, run: Run) -> None:
        """A small archive for the old experiment, with nothing but its mark."""
        old = OfflineSender(
            save_dir=self.options["save_dir"],
            experiment_key=key,
            tags=[SUPERSEDED_TAG],
            suffix="mark",
            **self.where,
        )
        old.on_run_start(run)
        old.send_other(SUPERSEDED_BY, self.place.key)
        old._close(run, None)

    def _close(self, run: Run, crash: str | None) -> None:
        with self._writing(), tempfile.TemporaryDirectory() as scratch:
            with self._messages, self._archive.open(_wire.MESSAGES_FILE, "w", force_zip64=True) as messages:
                self._messages.seek(0)
                shutil.copyfileobj(self._messages, messages)
            _wire.write_experiment_file(
                scratch,
                experiment_key=self.place.key,
                **self.where,
                tags=self.tags,
                start_time=self._started,
                stop_time=milliseconds(run),
                error=crash,
            )
            self._archive.write(os.path.join(scratch, _wire.EXPERIMENT_FILE), _wire.EXPERIMENT_FILE)
            self._archive.close()
            with open(self._unfinished, "rb+") as file:
                os.fsync(file.fileno())
            self._unfinished.replace(self._path)
        log.info("archive written; send it with `comet upload`", path=str(self._path))

    def _gather(self) -> list[bytes]:
        """Copy in the files of an SDK experiment, and return its messages, less its own measurements."""
        with tempfile.TemporaryDirectory() as scratch:
            self.start_sdk(scratch).end()
            messages, _ = copy_files(scratch, self._archive, _wire.MESSAGES_FILE, _wire.EXPERIMENT_FILE)
        return [
            line for line in messages.splitlines(keepends=True) if "metric" not in json.loads(line)["payload"]
        ]

    @contextlib.contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            # A half-written archive cannot be continued, so trying the same call again is no use.
            with contextlib.suppress(OSError):
                self._unfinished.unlink()
            cause = "its file was deleted" if isinstance(error, FileNotFoundError) else error
            raise ConfigError(f"no archive can be written in {self._directory}: {cause}") from None


def copy_files(folder: str, target: zipfile.ZipFile, *held_back: str) -> list[bytes]:
    """Copy in what the SDK's archive in `folder` holds. The files `held_back` are returned instead."""
    with zipfile.ZipFile(next(Path(folder).glob("*.zip"))) as source:
        for name in set(source.namelist()) - set(held_back):
            with source.open(name) as original, target.open(name, "w", force_zip64=True) as copy:
                shutil.copyfileobj(original, copy)
        return [source.read(name) for name in held_back]


def archive_name(key: str, seconds: float, suffix: str) -> str:
    """`comet upload *.zip` goes by name, and the last archive decides the status: so names sort by time."""
    return f"{key}-{datetime.fromtimestamp(seconds, UTC):%Y%m%d-%H%M%S%f}-{suffix}.zip"
