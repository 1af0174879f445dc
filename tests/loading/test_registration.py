import functools
import sys

import pytest

from trainhooks import ConfigError, Hooks, hookimpl, require_extra
from trainhooks.plugins.gc import GarbageCollector
from trainhooks.testing import Recorder

WORKING = """
from trainhooks import hookimpl
class Plugin:
    def __init__(self, *, target: float = 1.0):
        self.target = target
    @hookimpl
    def on_epoch_end(self): ...
"""


def plugin_with(body):
    namespace = {"hookimpl": hookimpl}
    exec("class Mine:\n" + "".join(f"    {line}\n" for line in body.split("|")), namespace)
    return namespace["Mine"]()


@pytest.mark.parametrize(
    ("body", "fix"),
    [
        ("def on_epoch_end(self): ...", "put @hookimpl above it"),
        ("def on_gradients(self): ...", "put @hookimpl above it"),
        ("def on_gradient(self): ...", "name it on_gradients"),
        ("def on_epoch_ended(self): ...", "name it on_epoch_end"),
        ("@hookimpl|def on_epoch_edn(self): ...", "Did you mean 'on_epoch_end'"),
        ("@hookimpl|def on_epoch_end(self, *, epoch): ...", r"remove the \*"),
        ("@hookimpl|def on_epoch_end(self, **kwargs): ...", "name the arguments it needs"),
        ("@hookimpl|def on_epoch_end(self, *args): ...", "name the arguments it needs"),
        ("@hookimpl|def on_epoch_end(self, epoc): ...", "Did you mean 'epoch'"),
        ("@hookimpl|def on_epoch_end(self, epoc=0): ...", "Did you mean 'epoch'"),
        ("@hookimpl|def on_epoch_end(run, epoch): ...", "add self"),
        ("@hookimpl|async def on_epoch_end(self): ...", "remove async"),
        ("@hookimpl|def on_epoch_end(self): yield", "wrapper=True"),
        ("@hookimpl(wrapper=True)|def on_epoch_end(self): ...", "a yield"),
        ("@hookimpl(hookwrapper=True)|def on_epoch_end(self): yield", "write wrapper=True"),
        ("def __init__(self): self.on_metrics = []|@hookimpl|def on_metrics(self): ...", "rename it"),
        ("def state_dict(self): ...", "add load_state_dict"),
        ("@hookimpl|def on_batch_end(self): ...", "Did you mean 'on_iteration_end'"),
        ("@hookimpl|def state_dict(self): ...", "remove @hookimpl"),
        ("def helper(self): ...", "implements no hook"),
    ],
)
def test_a_slip_is_an_error_that_names_the_plugin_and_the_fix(body, fix):
    with pytest.raises(ConfigError, match=f"plugin 'Mine'.*{fix}"):
        Hooks([plugin_with(body)])


def test_what_is_no_slip_registers_and_is_called():
    calls = []

    def decorated(function):
        return functools.wraps(function)(lambda *args: function(*args))

    class Mine:
        @property
        def experiment(self):
            raise AssertionError("registering must not read properties")

        def on_my_own_event(self): ...

        @hookimpl(optionalhook=True)
        def on_something_newer(self): ...

        @hookimpl
        @decorated
        def on_epoch_start(self, epoch=0):
            calls.append(epoch)

        @hookimpl(specname="on_iteration_end")
        def counted(self, epoch, iteration):
            calls.append((iteration, epoch))

    with Hooks([Mine()], strict=True).loop() as loop:
        list(loop.iterations("ab"))
    assert calls == [1, (1, 1), (2, 1)]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"plugins": [Recorder]}, r"a class, not an instance: write Recorder\(\)"),
        ({"plugins": ["comit"]}, "Did you mean 'comet'"),
        ({"plugins": "gc"}, "must be a list"),
        ({"plugins": Recorder()}, "must be a list"),
        ({"plugins": ["gc", "gc"]}, "listed twice"),
        ({"plugins": [Recorder()] * 2}, "listed twice"),
        ({"plugins": [None]}, "implements no hook"),
        ({"log_every": 0}, "'log_every' must be a whole number"),
        ({"sync_every": 1.5}, "'sync_every' must be a whole number"),
        ({"params": [1]}, "params must be a mapping"),
    ],
)
def test_a_wrong_argument_is_refused(arguments, message):
    with pytest.raises(ConfigError, match=message):
        Hooks(**arguments)


def test_an_instance_has_its_entry_points_name_or_else_its_classs():
    class Subclass(GarbageCollector):
        pass

    plugins = [GarbageCollector(), Subclass("iteration"), Recorder()]
    hooks = Hooks(plugins)
    assert [hooks.plugin(name) for name in ("gc", "gc-2", "Recorder")] == plugins
    with pytest.raises(ConfigError, match="Did you mean 'gc'"):
        hooks.plugin("GC")


def test_only_named_plugins_are_imported_so_a_broken_one_harms_nobody_else(install):
    install("good_package", WORKING, {"good": "Plugin"})
    install("broken_package", "import missing_dependency", {"broken": "Plugin"})
    Hooks(["gc", Recorder()])
    assert "good_package" not in sys.modules
    assert Hooks(["good"]).plugin("good").target == 1.0
    with pytest.raises(ConfigError, match=r"'broken' from broken_package 1\.0.*missing_dependency"):
        Hooks(["broken"])


def test_two_packages_that_claim_one_name_are_both_named(install):
    install("first_package", WORKING, {"same": "Plugin"})
    install("second_package", WORKING, {"same": "Plugin"})
    Hooks(["gc"])
    with pytest.raises(ConfigError, match=r"first_package 1\.0.* and second_package 1\.0"):
        Hooks(["same"])


def test_a_missing_extra_names_the_install_command():
    require_extra("present", "json")
    with pytest.raises(
        ConfigError, match=r'no_such_module is not installed.*pip install "trainhooks\[comet\]"'
    ):
        require_extra("comet", "json", "no_such_module")


def test_the_environment_adds_and_removes_plugins(monkeypatch, caplog):
    monkeypatch.setenv("TRAINHOOKS_PLUGINS", " log, gc ,,nan-guard")
    monkeypatch.setenv("TRAINHOOKS_DISABLE", "nan-guard,Recorder,comet,lgo")
    collector = GarbageCollector()
    hooks = Hooks([collector, Recorder(), "comet"])
    assert repr(hooks) == "Hooks(['gc', 'log'])"
    assert hooks.plugin("gc") is collector
    assert ("log" in hooks, "comet" in hooks) == (True, False)
    assert "Did you mean 'log'" in caplog.text


def test_the_first_plugin_that_returns_a_stream_wins():
    class Reader:
        def __init__(self, kind):
            self.kind = kind

        @hookimpl
        def read_dataset(self, source, options):
            return (self, dict(options)) if isinstance(source, self.kind) else None

    readers = [Reader(int), Reader(str), Reader(str)]
    options = {"batch_size": 2, "shuffle": False, "seed": 0, "columns": None, "name": None, "split": "train"}
    assert Hooks(readers).read_dataset("rows", batch_size=2, split="train") == (readers[1], options)
    with pytest.raises(ConfigError, match="no active plugin reads a source of type float"):
        Hooks(readers).read_dataset(1.0)
    with pytest.raises(ConfigError, match="huggingface"):
        Hooks().read_dataset("rows")


@pytest.mark.skipif(sys.version_info < (3, 14), reason="annotations are lazy from Python 3.14")
def test_a_plugins_annotations_may_name_what_only_type_checkers_import(install):
    source = """
from trainhooks import hookimpl
class Lazy:
    def __init__(self, size: int = 1, device: Unknown = None): ...
    @hookimpl
    def on_run_start(self, run: Unknown) -> Unknown: ...
"""
    install("lazy_package", source, {"lazy": "Lazy"})
    with Hooks(["lazy"], options={"lazy": {"size": 2, "device": "cpu"}}, strict=True).loop() as loop:
        assert loop.run.stats()["lazy"].calls == 1
    with pytest.raises(ConfigError, match="whole number"):
        Hooks(["lazy"], options={"lazy": {"size": "2"}})
