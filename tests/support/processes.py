"""Runs Python in other processes.

Importing Lightning or the Trainer takes ten seconds, so a test that needs torch forks its processes from
one that has the frameworks loaded. `run_python` is for the rest, and for tests of the fresh start itself.
"""

import atexit
import contextlib
import functools
import multiprocessing.connection
import os
import pickle
import signal
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

TIMEOUT = 240


def run_python(*arguments, python=sys.executable, status=0, timeout=TIMEOUT, **options):
    """Runs a new interpreter. Returns the `CompletedProcess`, which must have ended with `status`."""
    done = subprocess.run(
        [str(python), *map(str, arguments)], capture_output=True, text=True, timeout=timeout, **options
    )
    return checked(done, status)


def run_forked(*arguments, status=0, **options):
    """Like `run_python`, for a script, `-m` or `-c`, with the frameworks already loaded."""
    with Forked(*arguments, **options) as process:
        return checked(process.wait(), status)


def run_ranks(*arguments, ranks=2, status=0, env=None, **options):
    """`run_forked` for each rank, with the variables that torchrun sets. `status` may be a list."""
    statuses = status if isinstance(status, list) else [status] * ranks
    with contextlib.ExitStack() as stack:
        processes = [
            stack.enter_context(Forked(*arguments, env={**(env or os.environ), **variables}, **options))
            for variables in rank_variables(ranks)
        ]
        # A rank that fails leaves the others waiting for it, so the first to end is looked at first.
        running = dict(zip(processes, statuses, strict=True))
        while running:
            ended = multiprocessing.connection.wait(running, TIMEOUT) or running
            process = next(iter(ended))
            checked(process.wait(0), running.pop(process))
        return [process.wait() for process in processes]


def call_forked(function, *arguments, **options):
    """Returns `function(*arguments)` from a forked process, or None if that did not get so far."""
    return _call(run_forked, functools.partial(function, *arguments), **options).get(0)


def call_on_ranks(function, *arguments, ranks=2, **options):
    """Returns each rank's `function(*arguments)`, called in a gloo group."""
    call = functools.partial(_in_a_group, function, *arguments)
    results = _call(run_ranks, call, ranks=ranks, **options)
    return [results.get(rank) for rank in range(ranks)]


class Forked:
    """A running process, for a test that signals or watches it. Leaving the `with` block kills it."""

    def __init__(self, *arguments, cwd=".", env=None, start_new_session=False):
        self.arguments = [str(argument) for argument in arguments]
        self.returncode = None
        self._folder = tempfile.TemporaryDirectory()
        self._outputs = [Path(self._folder.name, name) for name in ("stdout", "stderr")]
        self._supervisor, theirs = multiprocessing.Pipe()
        with theirs, self._outputs[0].open("a") as stdout, self._outputs[1].open("a") as stderr:
            socket.send_fds(_fork_server(), [b"."], [one.fileno() for one in (theirs, stdout, stderr)])
        request = {
            "arguments": self.arguments,
            "folder": os.path.abspath(cwd),
            "environment": {name: str(value) for name, value in (env or os.environ).items()},
            "start_new_session": start_new_session,
        }
        self._supervisor.send(request)
        self.pid = self._supervisor.recv()

    def fileno(self):
        """Becomes readable when the process ends."""
        return self._supervisor.fileno()

    def poll(self, timeout=0):
        if self.returncode is None and self._supervisor.poll(timeout):
            self.returncode = self._supervisor.recv()
        return self.returncode

    def output(self):
        """What it has written so far, to stdout and to stderr."""
        return [path.read_text(errors="replace") for path in self._outputs]

    def wait_for(self, text):
        """Waits until the process has written `text`."""
        deadline = time.monotonic() + TIMEOUT
        while self.poll(0.02) is None and time.monotonic() < deadline and text not in "".join(self.output()):
            pass
        assert text in "".join(self.output()), "\n".join(self.output())

    def send_signal(self, number):
        if self.poll() is None:
            os.kill(self.pid, number)

    def wait(self, timeout=TIMEOUT):
        """Returns the `CompletedProcess`."""
        assert self.poll(timeout) is not None, "\n".join(["it is still running", *self.output()])
        return subprocess.CompletedProcess(self.arguments, self.returncode, *self.output())

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        with contextlib.suppress(ProcessLookupError):
            self.send_signal(signal.SIGKILL)
        self.poll(TIMEOUT)
        self._supervisor.close()
        self._folder.cleanup()


def checked(done, status):
    assert done.returncode == status, f"exit {done.returncode}\n{done.stdout[-4000:]}\n{done.stderr[-6000:]}"
    return done


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def rank_variables(ranks):
    common = {
        "WORLD_SIZE": ranks,
        "LOCAL_WORLD_SIZE": ranks,
        "GROUP_RANK": 0,
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": free_port(),
        "TORCHELASTIC_RUN_ID": "none",
    }
    return [{**common, "RANK": rank, "LOCAL_RANK": rank} for rank in range(ranks)]


_STARTING_ENVIRONMENT = {}


def note_environment():
    """The frameworks read some variables as they load, so no single test's may reach the fork server."""
    _STARTING_ENVIRONMENT.update(os.environ)


def fork_server_options():
    """The options for `subprocess` with which a new process, too, can start a `Forked`."""
    descriptor = _fork_server().fileno()
    return {"pass_fds": [descriptor], "env": {**os.environ, "FORK_SERVER": str(descriptor)}}


@functools.cache
def _fork_server():
    if "FORK_SERVER" in os.environ:
        return socket.socket(fileno=int(os.environ.pop("FORK_SERVER")))
    ours, theirs = socket.socketpair()
    with theirs:
        server = subprocess.Popen(
            [sys.executable, "-P", Path(__file__).with_name("fork_server.py"), str(theirs.fileno())],
            env=_STARTING_ENVIRONMENT or None,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            pass_fds=[theirs.fileno()],
        )
    atexit.register(lambda: server.kill() or server.wait())
    return ours


def _call(run, call, **options):
    """Returns the results by rank."""
    import cloudpickle

    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "call").write_bytes(cloudpickle.dumps(call))
        run("-c", f"from {__name__} import _answer; _answer({folder!r})", **options)
        return {int(path.stem): pickle.loads(path.read_bytes()) for path in Path(folder).glob("*.result")}


def _answer(folder):
    import cloudpickle

    path = Path(folder, f"{os.environ.get('RANK', 0)}.result")
    path.write_bytes(cloudpickle.dumps(pickle.loads(Path(folder, "call").read_bytes())()))


def _in_a_group(function, *arguments):
    import torch.distributed as dist

    dist.init_process_group("gloo")
    result = function(*arguments)
    if dist.is_initialized():
        dist.barrier()
        dist.destroy_process_group()
    return result
