import functools
import gc
import os
import re
import signal
import sys
from importlib.metadata import Distribution, PathDistribution

import pytest
from hypothesis import settings

from tests.support import loopback, processes
from tests.support.comet_standin import CometStandIn
from tests.support.wandb_standin import WandBStandIn

REFUSED = loopback.confine()
os.environ.setdefault("OMP_NUM_THREADS", "1")  # the models are tiny, and the cores are shared
processes.note_environment()
SLOW_FRAMEWORKS = {"monai", "pytorch_lightning", "transformers"}

settings.register_profile("seeded", derandomize=True, database=None, deadline=None)
settings.load_profile("seeded")

# Each `Hooks` and each Lightning trainer reads the entry points of some 200 packages, which takes 30 ms.
_entry_points_in = functools.cache(lambda folder: Distribution.entry_points.fget(PathDistribution(folder)))
PathDistribution.entry_points = property(lambda package: _entry_points_in(package._path))


@pytest.fixture(autouse=True)
def refused_addresses():
    """Fails a test that tried another machine, even if a library swallowed the refusal."""
    yield REFUSED
    attempts = REFUSED.read_text()
    REFUSED.write_text("")
    assert not attempts, f"this test tried to leave 127.0.0.1:\n{attempts}"


@pytest.fixture(autouse=True)
def quick_collections(request):
    """The Trainer collects garbage at each start. Searching the frameworks' objects takes half a second."""
    if request.path.name == "test_gc.py":
        yield
        return
    gc.freeze()
    yield
    gc.collect()
    gc.unfreeze()


@pytest.fixture(autouse=True)
def forget_signals_to_stop():
    """One holds for the process, and so would stop the tests that follow."""
    yield
    if signals := sys.modules.get("trainhooks._runtime.signals"):
        signals._process.stopped_job = None


@pytest.fixture
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def server(monkeypatch):
    """A stand-in for Comet's server."""
    with CometStandIn(retry_after=0.2) as stand_in:
        monkeypatch.setenv("COMET_URL_OVERRIDE", stand_in.url)
        assert "COMET_API_KEY" not in os.environ
        yield stand_in


@pytest.fixture
def wandb_server(monkeypatch):
    """A stand-in for W&B's server. A test that goes online also needs `WANDB_API_KEY`."""
    with WandBStandIn() as stand_in:
        monkeypatch.setenv("WANDB_BASE_URL", stand_in.url)
        monkeypatch.delenv("WANDB_MODE")
        yield stand_in


@pytest.fixture
def keep_sigint():
    """Lightning ignores SIGINT for good once it has seen a Ctrl-C."""
    handler = signal.getsignal(signal.SIGINT)
    yield
    signal.signal(signal.SIGINT, handler)


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Makes a package look installed: `install("name", source, {"plugin-name": "Class"})`."""
    modules = []

    def install(package, source, plugins):
        site = tmp_path / f"site-{package}"
        info = site / f"{package}-1.0.dist-info"
        info.mkdir(parents=True)
        (site / f"{package}.py").write_text(source)
        (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {package}\nVersion: 1.0\n")
        lines = [f"{name} = {package}:{target}" for name, target in plugins.items()]
        (info / "entry_points.txt").write_text("\n".join(["[trainhooks.plugins]", *lines]))
        monkeypatch.syspath_prepend(site)
        modules.append(package)

    yield install
    for module in modules:
        sys.modules.pop(module, None)


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Importing the frameworks leaves little garbage, and looking for it takes seconds."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.enable()


def pytest_sessionfinish():
    """Nor is it worth searching their objects again on the way out."""
    gc.freeze()


def pytest_collection_modifyitems(items):
    """Of the tests for every framework, `make quick` keeps Ignite, Lightning and the plain loop."""
    for item in items:
        arguments = item.callspec.params.values() if hasattr(item, "callspec") else ()
        if any(name in SLOW_FRAMEWORKS for name in arguments if isinstance(name, str)):
            item.add_marker(pytest.mark.slow)


def pytest_ignore_collect(collection_path, config):
    """`make quick` does not import a file that is slow as a whole: the imports alone take many seconds."""
    if config.option.markexpr != "not slow" or not collection_path.match("test_*.py"):
        return None
    return (
        True if re.search(r"^pytestmark = .*mark\.slow", collection_path.read_text("utf-8"), re.M) else None
    )
