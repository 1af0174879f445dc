"""A Python that has the frameworks loaded, and forks a process for each command line that it is sent.

`processes.py` starts it and talks to it. trainhooks itself is not loaded, so each process imports it anew.
"""

import atexit
import contextlib
import gc
import importlib.machinery
import os
import random
import runpy
import socket
import sys
import tempfile
import types
from multiprocessing.connection import Connection

PRELOADED = [
    "torch._dynamo",  # which the first optimizer would import
    "ignite.handlers",
    "lightning.pytorch",
    "monai",
    "pytorch_lightning",
    "transformers.trainer",
]


def serve(requests):
    """Returns only in a forked process, with the request that it is to carry out."""
    while descriptors := socket.recv_fds(requests, 1, 3)[1]:
        if os.fork() == 0:
            requests.close()
            return supervise(*descriptors)
        for descriptor in descriptors:
            os.close(descriptor)
        with contextlib.suppress(ChildProcessError):
            while os.waitpid(-1, os.WNOHANG)[0]:
                pass
    os._exit(0)


def supervise(channel, *streams):
    """Forks again, since only a process's parent can learn how it ended."""
    with Connection(channel) as client:
        request = client.recv()
        child = os.fork()
        for number, stream in enumerate(streams, 1):
            if child == 0:
                os.dup2(stream, number)
            os.close(stream)
        if child == 0:
            if request["start_new_session"]:
                os.setsid()
            return request
        with contextlib.suppress(BrokenPipeError):
            client.send(child)
            client.send(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
    os._exit(0)


def start_afresh(environment, folder):
    """Sets what a new interpreter would have taken from its surroundings, or from chance."""
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(environment)
    added = environment.get("PYTHONPATH", "").split(os.pathsep)
    new = [path for path in added if path and path not in sys.path]
    sys.path[:0] = new
    importlib.invalidate_caches()
    tempfile.tempdir = None
    if importlib.machinery.PathFinder.find_spec("sitecustomize", new):
        del sys.modules["sitecustomize"]
        importlib.import_module("sitecustomize")
    if "torch" in sys.modules:
        sys.modules["torch"].default_generator.seed()
        sys.modules["numpy"].random.seed(random.getrandbits(32))
    if "lightning_utilities.core.rank_zero" in sys.modules:
        rank_zero_only = sys.modules["lightning_utilities.core.rank_zero"].rank_zero_only
        rank_zero_only.rank = int(environment.get("RANK", 0))


def run_as_python(arguments):
    sys.orig_argv = [sys.executable, *arguments]
    first, *rest = arguments
    if first == "-c":
        sys.argv = ["-c", *rest[1:]]
        sys.path.insert(0, "")
        sys.modules["__main__"] = types.ModuleType("__main__")
        exec(compile(rest[0], "<string>", "exec"), vars(sys.modules["__main__"]))
    elif first == "-m":
        sys.argv = rest
        sys.path.insert(0, os.getcwd())
        runpy.run_module(rest[0], run_name="__main__", alter_sys=True)
    else:
        sys.argv = arguments
        sys.path.insert(0, os.path.dirname(os.path.abspath(first)))
        runpy.run_path(os.path.abspath(first), run_name="__main__")


def mend_the_oldest_trainer():
    """On several CPU ranks it loads its optimizer to "cpu:0", which torch does not know."""
    if getattr(sys.modules.get("transformers"), "__version__", "").startswith("5.6."):
        sys.modules["torch"].serialization.register_package(
            11, lambda storage: None, lambda storage, place: storage if place == "cpu:0" else None
        )


def leave_quickly():
    """The last exit handler. Python would take over a second more to take the frameworks apart."""
    if isinstance(status, int):
        sys.modules.pop("__main__")
        gc.collect()  # closes the files that the script left open
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(status)


if __name__ == "__main__":
    status = None
    atexit.register(leave_quickly)
    gc.disable()
    for name in PRELOADED:
        with contextlib.suppress(ModuleNotFoundError):  # the newer Pythons are tested without torch
            importlib.import_module(name)
    mend_the_oldest_trainer()
    sys.stdout.flush()  # or each forked process would print what the imports left in the buffer
    gc.freeze()
    gc.enable()
    request = serve(socket.socket(fileno=int(sys.argv[1])))
    start_afresh(request["environment"], request["folder"])
    try:
        run_as_python(request["arguments"])
        status = 0
    except SystemExit as exit:
        status = exit.code or 0
        raise
