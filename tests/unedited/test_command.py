"""`trainhooks run` itself, with a third party's toy framework."""

import os
import pty
import signal
import sys
import tomllib
from pathlib import Path

import pytest

from tests.support.optional_torch import needs_torch
from tests.support.processes import free_port, run_python
from tests.unedited.conftest import COMMAND
from trainhooks import read_history

pytestmark = pytest.mark.slow

PYTHON = sys.executable
TRAIN = "import toy; toy.Trainer().fit()\n"
LOSSES = [(1, 1), (2, 2), (3, 3)]


def losses(folder="journals", name="loss"):
    return [job.series(name) for job in read_history(folder)]


@pytest.mark.parametrize(
    "command",
    [
        "{python} train.py",
        "{python} -m train",
        "./train.py",
        "sh launch.sh",
        pytest.param(
            "{python} -m torch.distributed.run --master-port {port} --nproc-per-node 2 train.py",
            marks=needs_torch,
        ),
        pytest.param(
            "{python} -m accelerate.commands.accelerate_cli launch --cpu train.py", marks=needs_torch
        ),
    ],
)
def test_every_way_to_start_a_script_hands_the_plugins_on(command, run):
    Path("train.py").write_text(f"#!{PYTHON}\n{TRAIN}")
    Path("train.py").chmod(0o755)
    Path("launch.sh").write_text("./train.py")
    done = run("-p journal -p log", *command.format(python=PYTHON, port=free_port()).split())
    assert losses() == [LOSSES]
    assert "no plugin was attached" not in done.stderr


def test_without_the_command_nothing_of_ours_is_loaded(run):
    script = TRAIN + "import sys; print([name for name in sys.modules if 'trainhooks' in name.split('.')])"
    assert run_python("-c", script).stdout == "[]\n"


def test_the_config_and_the_command_line_give_options(run):
    Path("hooks.toml").write_text(
        'plugins = ["journal"]\nlog_every = 2\noptions.journal.directory = "lost"\nattach.toy.metric = "size"'
    )
    run("-c hooks.toml -o journal.directory=007", PYTHON, "-c", TRAIN)
    assert losses("007", "size") == [[(2, 2)]]


def test_a_script_with_hooks_of_its_own_gets_the_plugins_once(run):
    script = """
from trainhooks import Hooks
hooks = Hooks(["log", "journal"], options={"journal": {"directory": "own"}})
with hooks.loop() as loop:
    for number in loop.iterations([1, 2, 3]):
        loop.log_metrics({"loss": number})
print(*hooks, len(list(Hooks(environment=False))))
"""
    done = run("-p gc -p journal -o journal.directory=given", PYTHON, "-c", script)
    assert done.stdout.splitlines()[-1] == "RunCommand log journal gc 0"
    assert (losses("given"), Path("own").exists()) == ([LOSSES], False)
    assert "no plugin was attached" not in done.stderr


def test_programs_that_a_run_starts_are_left_alone(run):
    child = TRAIN + "import sys; print('trainhooks' in sys.modules)"
    script = f"""
import subprocess, sys, toy
subprocess.run([sys.executable, "-c", "import sys; print('trainhooks' in sys.modules)"])
toy.Trainer(each=lambda number: number == 2 and subprocess.run([sys.executable, "-c", {child!r}])).fit()
subprocess.run([sys.executable, "-c", {child!r}])
"""
    assert run("-p journal", PYTHON, "-c", script).stdout.split() == ["False", "False", "True"]
    assert losses() == [LOSSES, LOSSES]


def test_a_subclass_runs_its_own_method_once(run):
    script = """
import toy
class Base(toy.Trainer):
    def __init_subclass__(cls, color=None):
        super().__init_subclass__()
        print(color)
class Loud(Base, color="red"):
    def fit(self, *batches):
        print("fit")
        super().fit(*batches)
Loud().fit()
"""
    assert run("-p journal", PYTHON, "-c", script).stdout.split() == ["red", "fit"]
    assert losses() == [LOSSES]


def test_an_existing_sitecustomize_still_runs(run, monkeypatch):
    Path("site").mkdir()
    Path("site/sitecustomize.py").write_text("MARK = 'theirs'")
    script = TRAIN + "import sitecustomize, sys; print(sitecustomize.MARK)"
    monkeypatch.setenv("PYTHONPATH", f"{Path('site').absolute()}:{os.environ['PYTHONPATH']}")
    assert run("-p journal", PYTHON, "-c", script).stdout == "theirs\n"
    assert losses() == [LOSSES]


@pytest.mark.parametrize(
    ("options", "config", "message", "status"),
    [
        ("-p jornal", "", "no installed plugin is named 'jornal'. Did you mean 'journal'", 1),
        ("-p journal -o journal.folder=x", "", "has no option 'folder'", 1),
        ("-p gc -o gc.every=often", "", "'every' must be", 1),
        ("-o gc.every=2", "", "name it with --plugin", 2),
        ("-c absent.toml", "", "absent.toml: cannot be read", 1),
        ("-c hooks.toml", "log_every = 0", "'log_every' must be", 1),
        ("-c hooks.toml", "options = 3", "'options' must be a table", 1),
        ("-c hooks.toml", "attach.lightnin.checkpoint = 'x'", "Did you mean 'lightning'", 1),
        ("-c hooks.toml", "attach.transformers.save_at_stop = 'x'", "must be true or false", 1),
        ("--checkpoints hooks.toml", "", "is a file", 2),
    ],
)
def test_a_mistake_fails_before_the_command_starts(options, config, message, status, run):
    Path("hooks.toml").write_text(config)
    done = run(options, "touch", "started", status=status)
    assert message in done.stderr
    assert "Traceback" not in done.stderr
    assert not Path("started").exists()


def test_one_line_says_that_nothing_was_attached_and_the_rest_is_the_commands(run):
    script = "import sys; print(input(), sys.argv[1:]); sys.exit(3)"
    done = run("-p journal", PYTHON, "-c", script, "-p", "--help", status=3, input="typed")
    assert done.stdout == "typed ['-p', '--help']\n"
    (line,) = done.stderr.splitlines()
    assert "no trainer of ignite, lightning, toy, transformers." in line


def test_a_version_that_cannot_be_served_is_an_error(run, monkeypatch):
    monkeypatch.setenv("TOY_VERSION", "0.9")
    assert "cannot serve toy 0.9" in run("-p journal", PYTHON, "-c", TRAIN, status=1).stderr


def test_the_versions_that_are_served_are_those_of_the_extras():
    from trainhooks.adapters._unedited import ignite, lightning, transformers

    extras = tomllib.loads(Path(__file__).parents[2].joinpath("pyproject.toml").read_text())["project"]
    for framework in (ignite.Ignite, lightning.Lightning, transformers.Transformers):
        requirement = extras["optional-dependencies"][framework.__name__.lower()][0]
        assert set(framework.trainers.values()) == {requirement[requirement.index(">") :]}


@pytest.mark.skipif(not Path("/proc/self/cmdline").exists(), reason="needs /proc")
def test_a_secret_in_the_config_is_on_no_command_line(run):
    Path("hooks.toml").write_text('plugins = ["notify"]\noptions.notify.urls = ["json://127.0.0.1:9/hush"]')
    script = "import os; print(open('/proc/self/cmdline').read(), os.environ)"
    assert "hush" not in run("-c hooks.toml", PYTHON, "-c", script).stdout


@pytest.mark.parametrize("name", ["SIGTERM", "SIGINT", "SIGHUP", "SIGUSR1"])
def test_a_signal_reaches_the_command_and_its_death_is_ours(name, run):
    script = f"""
import os, signal, time
signal.signal(signal.{name}, signal.SIG_DFL)
os.kill(int(os.environ["SUPERVISOR"]), signal.{name})
time.sleep(200)
"""
    run("", PYTHON, "-c", script, status=-signal.Signals[name])


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux ends a child with its parent")
def test_kill_9_ends_the_command_too(run):
    script = "import os, time; os.kill(os.getppid(), 9); time.sleep(200); print('alive')"
    assert run("", PYTHON, "-c", script, status=-signal.SIGKILL).stdout == ""


def test_ctrl_c_arrives_once(run):
    script = """
import os, signal
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT, signal.SIGUSR2])
os.kill(os.getppid(), signal.SIGSTOP)  # so that a second one could not merge with the first
print("ready", flush=True)
signal.sigwait([signal.SIGINT])
os.kill(os.getppid(), signal.SIGUSR2)
os.kill(os.getppid(), signal.SIGCONT)
signal.sigwait([signal.SIGUSR2])
print("again" if signal.SIGINT in signal.sigpending() else "once", flush=True)
"""
    child, terminal = pty.fork()
    if child == 0:
        os.execv(PYTHON, [PYTHON, "-c", COMMAND, "run", PYTHON, "-c", script])
    with open(terminal, "r+b", buffering=0) as screen:
        assert screen.readline() == b"ready\r\n"
        screen.write(b"\x03")
        assert screen.readline().endswith(b"once\r\n")
        assert os.waitpid(child, 0)[1] == 0
