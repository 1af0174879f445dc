"""`trainhooks run --checkpoints`, with a third party's toy framework."""

import json
import signal
import sys
from pathlib import Path

import pytest

from trainhooks.unedited._checkpoints import BLOCK, _checksums

pytestmark = pytest.mark.slow

PYTHON = sys.executable
SCRIPT = """
import os, signal, sys, time, toy
supervisor = int(os.environ["SUPERVISOR"])

def each(number):
    print(number, flush=True)
    exec(dict(plan.split(":", 1) for plan in sys.argv[1:]).get(str(number), ""))

def wait_for_the_stop():
    while not trainer.run.stop_reason:
        time.sleep(0.01)

trainer = toy.Trainer(6, each)
trainer.fit()
print("after")
"""
TERM = "signal.raise_signal(signal.SIGTERM)"


@pytest.fixture
def train(run):
    """Each plan, as in "3:CODE", has the script run that code in that step. Returns what it printed."""
    Path("train.py").write_text(SCRIPT)

    def train(*plans, options="", **more):
        train.done = run(f"--checkpoints saved {options}", PYTHON, "train.py", *plans, **more)
        return " ".join(train.done.stdout.split())

    return train


def saved(folder="saved/fit-1"):
    return {
        path.parent.name: json.loads(path.read_text())["step"]
        for path in Path(folder).glob("*/contents.json")
    }


@pytest.mark.parametrize("name", ["SIGTERM", "SIGUSR1"])
@pytest.mark.parametrize("whom", ["supervisor", "os.getpid()", "0"])
def test_a_signal_saves_and_exits_with_75_and_the_same_command_goes_on(name, whom, train):
    plan = f"2:os.kill({whom}, signal.{name}); wait_for_the_stop()"
    assert train(plan, status=75, start_new_session=True) == "1 2"
    assert train() == "3 4 5 6 after"
    assert train() == "after"
    assert "has finished before" in train.done.stderr


def test_a_time_limit_exits_with_75_and_an_early_stop_finishes_the_fit(train):
    assert train(options="-p time-limit -o seconds=1e-9", status=75) in ("", "1")
    assert train("3:trainer.run.stop()").endswith("2 3 after")
    assert train() == "after"


def test_a_signal_before_the_fit_ends_the_script_with_75(run):
    script = "import os, signal, time; os.kill(os.getppid(), signal.SIGUSR1); time.sleep(200)"
    assert run("--checkpoints saved", PYTHON, "-c", script, status=75).stderr == ""


def test_a_shell_that_is_signalled_too_does_not_cut_the_save_short(train, run):
    plan = "2:os.killpg(0, signal.SIGTERM); time.sleep(0.5)"
    command = ["sh", "-c", f"{PYTHON} train.py '{plan}' > /dev/null 2>&1; touch next"]
    run("--checkpoints saved", *command, status=75, start_new_session=True)
    assert (saved(), Path("next").exists()) == ({"save-1": 1, "save-2": 2}, False)


def test_a_crash_keeps_its_exit_code_even_if_the_launcher_then_signals_a_rank(train, monkeypatch):
    monkeypatch.setenv("LOCAL_RANK", "0")
    assert train(f"2:{TERM}; 1 / 0", status=1) == "1 2"


def test_it_saves_on_a_timer(train):
    timer = "2:sys.modules['trainhooks.unedited._plugin'].SAVE_EVERY_SECONDS = 0"
    asked = "\nwhile trainer.run._state.checkpoint_requested_at is None: time.sleep(0.01)"
    train(timer + asked, "4:os.kill(os.getpid(), 9)", status=-signal.SIGKILL)
    assert train().split()[0] in "34"


def test_only_the_last_two_are_kept(train):
    for step in (2, 3, 4):
        train(f"{step}:{TERM}", status=75)
    assert saved() == {"save-3": 3, "save-4": 4}
    assert len(list(Path("saved/fit-1").iterdir())) == 2


@pytest.mark.parametrize(
    ("file", "damage"),
    [
        ("state.json", lambda path: path.write_bytes(path.read_bytes()[:-9])),
        ("state.json", lambda path: path.write_bytes(path.read_bytes().replace(b"4", b"5", 1))),
        ("state.json", Path.unlink),
        ("contents.json", lambda path: path.write_bytes(b"\xff\0")),
        ("contents.json", lambda path: path.write_bytes(b"")),
        ("contents.json", Path.unlink),  # as after a kill in the middle of a save
    ],
)
def test_a_damaged_checkpoint_falls_back_on_the_older(file, damage, train):
    for step in (2, 4):
        train(f"{step}:{TERM}", status=75)
    damage(Path("saved/fit-1/save-3", file))
    assert train() == "3 4 5 6 after"
    assert saved() == {"save-2": 2, "save-4": 6}


def test_with_every_checkpoint_damaged_it_does_not_start_over_in_silence(train):
    train("2:1 / 0", status=1)
    Path("saved/fit-1/save-1/state.json").write_text("")
    assert train(status=1) == ""
    assert "every checkpoint in" in train.done.stderr


def test_a_large_file_is_checked_at_its_ends_and_in_between(tmp_path):
    found = []
    with open(tmp_path / "large", "wb", buffering=0) as file:
        file.truncate(128 * BLOCK)
        for place in (0, 64 * BLOCK, 128 * BLOCK - 1):
            found.append(_checksums(tmp_path)["large"])
            file.seek(place)
            file.write(b"!")
    assert len({*found, _checksums(tmp_path)["large"]}) == 4


def test_scripts_that_run_in_turn_have_a_folder_each(train, run):
    def both(plan, status):
        command = f"{PYTHON} train.py && {PYTHON} train.py '{plan}'"
        return " ".join(run("--checkpoints saved", "sh", "-c", command, status=status).stdout.split())

    assert both(f"2:{TERM}", 75) == "1 2 3 4 5 6 after 1 2"
    assert both("0:", 0) == "after 3 4 5 6 after"
    assert saved("saved/script-2/fit-1") == {"save-2": 2, "save-3": 6}


def test_a_script_that_torchrun_restarts_keeps_its_folder(train, run):
    crash = f"{PYTHON} train.py '2:trainer.run.request_checkpoint()' 5:1/0 > /dev/null"
    command = f"{crash}; TORCHELASTIC_RESTART_COUNT=1 {PYTHON} train.py"
    assert run("--checkpoints saved", "sh", "-c", command).stdout.split() == [*"3456", "after"]


def test_a_folder_that_is_in_use_is_refused(train):
    again = (
        "[sys.executable, '-m', 'trainhooks.cli', 'run', '--checkpoints=saved', sys.executable, 'train.py']"
    )
    assert train(f"2:import subprocess; print(subprocess.run({again}).returncode)") == "1 2 1 3 4 5 6 after"
    assert "another script is saving in" in train.done.stderr


def test_a_rank_does_not_outlive_kill_9(train, run):
    plan = "2:os.kill(supervisor, 9); time.sleep(200)"
    done = run("--checkpoints saved", "sh", "-c", f"{PYTHON} train.py '{plan}'; :", status=-signal.SIGKILL)
    assert done.stdout.split() == ["1", "2"]


def test_under_a_framework_that_it_cannot_resume_it_says_so_and_a_signal_is_the_scripts(run):
    script = """
import os, time, trainhooks
with trainhooks.Hooks().loop():
    os.kill(os.getppid(), 15)
    time.sleep(200)
"""
    done = run("--checkpoints saved", PYTHON, "-c", script, status=-signal.SIGTERM)
    assert "--checkpoints cannot resume training under 'loop'" in done.stderr
