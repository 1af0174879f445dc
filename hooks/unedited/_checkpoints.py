"""The checkpoints of `trainhooks run --checkpoints`: a folder for each fit, and in it one for each save."""

from __future__ import annotations

import contextlib
import fcntl
import functools
import itertools
import json
import os
import shutil
import sys
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, Any

from trainhooks import ConfigError, Run, Signals, StateError, get_logger
from trainhooks.support import replacing, version_of

from .._loading.command import Command
from ._notes import Notes, locked
from ._plugin import STOP_SIGNALS

FORMAT_VERSION = 1
CONTENTS = "contents.json"  # written last, so a folder without it is no checkpoint
BLOCK = 1 << 20
BLOCKS_CHECKED = 64

log = get_logger("trainhooks")
_fit_numbers = itertools.count(1)
_held_until_exit: list[IO[str]] = []


class Fit:
    """One fit's checkpoints. While it trains, it is the trainer's attribute `trainhooks_fit`.

    Attributes:
        checkpoint: The folder of the newest whole checkpoint, if there is one.
        step: The optimizer step at which that stands.
        finished: Whether that is the final one, so that the fit must train no more.
    """

    def __init__(self, command: Command, write: Callable[[Any, Path], int]) -> None:
        self._root = Path(command.checkpoints or "")
        self._folder = self._root / _script_folder(command.notes) / f"fit-{next(_fit_numbers)}"
        self._notes = Notes(command.notes)
        self._write = write
        self.checkpoint, contents = _newest_whole(self._folder)
        self.step: int = contents.get("step", -1)
        self._ending: dict[str, Any] | None = contents.get("ending")
        self.finished = self._ending is not None
        self.signalled = False
        self._is_first_rank = False
        self._number = max(_numbered(self._folder), default=0)

    def save(self, trainer: Any) -> None:
        """Saves a checkpoint, and keeps the one before it. All ranks call it."""
        self._number += 1
        folder = self._folder / f"save-{self._number}"
        step = self._write(trainer, folder)
        if self._is_first_rank:
            contents = {"version": FORMAT_VERSION, "step": step, "ending": self._ending}
            with replacing(folder / CONTENTS) as draft:
                Path(draft).write_text(json.dumps({**contents, "files": _checksums(folder, flush=True)}))
            for number, older in _numbered(self._folder).items():
                if number < self._number and older != self.checkpoint:
                    shutil.rmtree(older, ignore_errors=True)
        self.checkpoint = folder

    def save_final(self, trainer: Any) -> None:
        """Call it after the run. It saves unless the fit is to go on, has failed, or had finished before."""
        if self._ending and not self.finished:
            self.save(trainer)

    def started(self, run: Run) -> None:
        self._is_first_rank = run.rank == 0
        if self._is_first_rank:
            _claim(self._root)
        if self._is_first_rank and self.finished:
            log.warning("this fit has finished before, and trains no more", checkpoint=str(self.checkpoint))
        if self.checkpoint is None:  # so that even an early kill goes on as the same job
            run.request_checkpoint()
        if self._ending and self._ending["status"] == "stopped":
            run.stop(self._ending["reason"] or "it had stopped early")

    def ended(self, run: Run, status: str) -> None:
        if status == "stopped" and run.requeue:
            self._notes.add("stop")
        elif status in ("completed", "stopped"):
            self._ending = {"status": status, "reason": run.stop_reason}

    def _hear(self, name: str) -> None:
        self.signalled = True
        # A launcher sends SIGTERM to its ranks when one has crashed too, and that job must not be requeued.
        if "LOCAL_RANK" not in os.environ:
            self._notes.add("stop")


@contextlib.contextmanager
def next_fit(command: Command, trainer: Any, write: Callable[[Any, Path], int]) -> Iterator[Fit]:
    """Encloses a fit, and ends the process after one that was stopped to go on later."""
    notes = Notes(command.notes)
    fit = Fit(command, write)
    trainer.trainhooks_fit = fit
    try:
        with contextlib.closing(Signals(STOP_SIGNALS, plugin="trainhooks run")) as signals:
            signals.listen(fit._hear)
            with notes.hold("fit", shared=True):
                yield fit
    finally:
        del trainer.trainhooks_fit
    if "stop" in notes:
        if fit._is_first_rank and fit.checkpoint:
            log.warning("stopped; the same command goes on from here", checkpoint=str(fit.checkpoint))
        # Launchers kill the other ranks as soon as one fails, and the first still has events to deliver.
        sys.exit(os.EX_TEMPFAIL if os.environ.get("LOCAL_RANK", "0") == "0" else 0)


@functools.cache
def _script_folder(notes_folder: str) -> str:
    """A command may run several scripts in turn. The next begins when all processes of one have ended."""
    notes = Notes(notes_folder)
    if not notes.folder.exists():
        raise ConfigError("--checkpoints needs `trainhooks run` on each machine: put srun or ssh before it")
    with notes.hold("scripts") as tally:
        was_restarted = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0") != "0"
        if not (notes.is_held("script") or (was_restarted and tally.tell())):
            tally.write("|")
        number = tally.tell()
        _held_until_exit.append(notes.hold("script", shared=True))
    return f"script-{number}" if number > 1 else ""


@functools.cache
def _claim(root: Path) -> None:
    try:
        _held_until_exit.append(locked(root / "lock", fcntl.LOCK_EX | fcntl.LOCK_NB))
    except BlockingIOError:
        raise ConfigError(f"another script is saving in {root} right now: give each its own folder") from None
    except OSError:  # some cluster file systems have no locks
        log.debug("the checkpoints' folder cannot be locked", folder=str(root))


def _numbered(folder: Path) -> dict[int, Path]:
    return {int(path.name[5:]): path for path in folder.glob("save-*") if path.name[5:].isdecimal()}


def _newest_whole(fit_folder: Path) -> tuple[Path | None, dict[str, Any]]:
    saves = [folder for _, folder in sorted(_numbered(fit_folder).items()) if (folder / CONTENTS).exists()]
    for folder in reversed(saves):
        with contextlib.suppress(json.JSONDecodeError, UnicodeDecodeError):
            contents = upgrade(json.loads((folder / CONTENTS).read_text()))
            if contents["files"].items() <= _checksums(folder).items():
                return folder, contents
        log.warning("a damaged checkpoint is passed over", checkpoint=str(folder))
    if saves:
        raise StateError(f"every checkpoint in {fit_folder} is damaged: to start that fit over, delete it")
    return None, {}


def upgrade(contents: Any) -> Any:
    version_of(contents, FORMAT_VERSION, "trainhooks run")
    return contents


def _checksums(folder: Path, *, flush: bool = False) -> dict[str, str]:
    """Each file's size and CRC. A large file is sampled, since every rank reads this much at a resume."""
    found = {}
    for path in filter(Path.is_file, folder.rglob("*")):
        size = path.stat().st_size
        crc = 0
        with path.open("rb") as file:
            for start in [*range(0, size, max(BLOCK, size // BLOCKS_CHECKED)), max(size - BLOCK, 0)]:
                crc = zlib.crc32(os.pread(file.fileno(), BLOCK, start), crc)
            if flush:  # the machine may be about to go
                os.fsync(file.fileno())
        found[str(path.relative_to(folder))] = f"{size} {crc:08x}"
    return found
