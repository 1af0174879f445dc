"""The plugin that every `Hooks` has under `trainhooks run`."""

from __future__ import annotations

import contextlib
import os
import signal
import threading
import time

from trainhooks import Run, Signals, get_logger, hookimpl

from .._loading.command import VARIABLE, Command
from ._notes import Notes

SAVE_EVERY_SECONDS = 15 * 60
STOP_SIGNALS = ("SIGTERM", "SIGUSR1")

log = get_logger("trainhooks")


class RunCommand:
    """Tells `trainhooks run` of each run. With `--checkpoints`, it asks for them, and for the stop."""

    all_ranks = True
    critical = True

    def __init__(self, command: Command) -> None:
        self._wants_checkpoints = command.checkpoints is not None
        self._notes = Notes(command.notes)
        self._at_end = contextlib.ExitStack()

    @hookimpl
    def on_run_start(self, run: Run) -> None:
        self._notes.add("attached")
        # The ranks have been started by now. A program that starts during a run is none of them.
        if VARIABLE in os.environ:
            self._at_end.callback(os.environ.update, {VARIABLE: os.environ.pop(VARIABLE)})
        if not (self._wants_checkpoints and run.kind == "fit"):
            return
        fit = getattr(run.native, "trainhooks_fit", None)
        if fit:
            fit.started(run)
            self._listen(run)
            if not fit.finished and (fit.signalled or "stop" in self._notes):
                run.stop("asked to stop before training began", requeue=True)
        else:
            self._notes.add("unresumable")
            if run.rank == 0:
                log.warning(
                    f"--checkpoints cannot resume training under {run.framework!r}: nothing is saved there, "
                    f"and signals go to the script. It serves Lightning and the transformers Trainer"
                )

    @hookimpl
    def on_run_end(self, run: Run, status: str) -> None:
        self._at_end.close()
        if run.kind == "fit" and hasattr(run.native, "trainhooks_fit"):
            run.native.trainhooks_fit.ended(run, status)

    def _listen(self, run: Run) -> None:
        signals = Signals(STOP_SIGNALS, plugin="trainhooks run")
        signals.listen(lambda name: run.stop(f"received {name}", requeue=True))
        self._at_end.callback(signals.close)
        is_over = threading.Event()
        self._at_end.callback(is_over.set)
        threading.Thread(target=self._watch, args=(run, is_over), name="trainhooks-run", daemon=True).start()

    def _watch(self, run: Run, is_over: threading.Event) -> None:
        last_save = time.monotonic()
        while not is_over.wait(0.1):
            if "stop" in self._notes:
                run.stop("trainhooks run received a signal to stop", requeue=True)
            if run.rank == 0 and time.monotonic() >= last_save + SAVE_EVERY_SECONDS:
                last_save = time.monotonic()
                run.request_checkpoint()
            # After `kill -9`, a launcher's ranks would train on, and save beside those of the next start.
            if self._notes.folder.exists() and not self._notes.is_held("supervisor"):
                os.kill(os.getpid(), signal.SIGKILL)
