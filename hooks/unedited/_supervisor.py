"""Starts the command of `trainhooks run`, hands it the signals, and learns how it ended."""

from __future__ import annotations

import json
import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

from .._loading.command import VARIABLE, Command
from ._notes import Notes
from ._plugin import STOP_SIGNALS

_FROM_KEYBOARD = {signal.SIGINT, signal.SIGQUIT}
_AWAITED = {*_FROM_KEYBOARD, signal.SIGHUP, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2, signal.SIGCHLD}
_PR_SET_PDEATHSIG = 1


def supervise(arguments: Sequence[str], command: Command) -> tuple[int, bool]:
    """Returns the exit code, or minus the deadly signal, and whether anything was attached.

    Call `hold_signals` first.
    """
    with tempfile.TemporaryDirectory(prefix="trainhooks-run-", ignore_cleanup_errors=True) as folder:
        notes = Notes(folder)
        with notes.hold("supervisor"):
            process = _start(arguments, command._replace(notes=folder))
            while process.poll() is None:
                number = _next_signal()
                if number and number.name in STOP_SIGNALS and command.checkpoints:
                    number = _ask_to_stop(number, notes)
                if number:
                    process.send_signal(number)
            if "stop" not in notes:
                return process.returncode, "attached" in notes
            notes.hold("fit").close()  # a shell that was signalled too has left before its script has saved
            return os.EX_TEMPFAIL, True


def hold_signals() -> None:
    """From now on signals wait for `supervise`, in threads that a plugin's imports start too."""
    signal.pthread_sigmask(signal.SIG_BLOCK, _AWAITED)


def exit_like(status: int) -> None:
    if status < 0:
        if -status != signal.SIGKILL:
            signal.signal(-status, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [-status])
        signal.raise_signal(-status)
    sys.exit(status if status >= 0 else 128 - status)


def _start(arguments: Sequence[str], command: Command) -> subprocess.Popen[bytes]:
    def prepare() -> None:
        if command.checkpoints:  # a scheduler may warn every process, and launchers would die of it
            signal.signal(signal.SIGUSR1, signal.SIG_IGN)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, _AWAITED)
        if sys.platform == "linux":  # `kill -9` cannot be handed on
            import ctypes

            ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)

    paths = [str(Path(__file__).with_name("_site")), os.environ.get("PYTHONPATH")]
    variables = {VARIABLE: json.dumps(command._asdict()), "PYTHONPATH": os.pathsep.join(filter(None, paths))}
    return subprocess.Popen(arguments, env=os.environ | variables, close_fds=False, preexec_fn=prepare)


def _next_signal() -> signal.Signals | None:
    """Waits for one. Returns it, unless it tells of the command's end, or a terminal sent it to both."""
    if sys.platform == "linux":
        found = signal.sigwaitinfo(_AWAITED)
        number = signal.Signals(found.si_signo)
        is_from_a_process = found.si_code <= 0
    else:
        signal.signal(signal.SIGCHLD, lambda *_: None)  # elsewhere, one that nobody handles is dropped
        number = signal.Signals(signal.sigwait(_AWAITED))
        is_from_a_process = not os.isatty(0)
    return (
        None if number == signal.SIGCHLD or (number in _FROM_KEYBOARD and not is_from_a_process) else number
    )


def _ask_to_stop(number: signal.Signals, notes: Notes) -> signal.Signals | None:
    """Returns the signal for the command. Ranks in a fit read the note: a launcher would cut them short."""
    if "unresumable" in notes:
        return number
    notes.add("stop")
    return None if notes.is_held("fit") else signal.SIGTERM
