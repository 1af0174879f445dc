import contextlib
import os
import pickle
import random
import signal
import subprocess
import sys
import threading
from pathlib import Path

import pytest

from tests.relay.sinks import Sink
from tests.support.processes import run_python
from tests.support.tracking import (
    VERSION_1,
    delivery_of,
    helpers_of,
    is_running,
    losses,
    printed_command,
    recorded,
    run_command,
    train,
    wait_until,
)
from trainhooks import ConfigError, Hooks, Relay, StateError, replay
from trainhooks.plugins.time_limit import TimeLimit
from trainhooks.testing import Recorder, check_plugin

slow = pytest.mark.slow


def relay(options=None, **settings):
    return Relay(Sink, {"path": os.path.abspath("sink"), **(options or {})}, **{"deadline": 60, **settings})


def fault(name):
    path = Path(f"sink.{name}")
    path.touch()
    return path


def open_files():
    """Each descriptor with what it points to, pipes too, since a number may be used again."""
    files = set()
    for descriptor in map(int, os.listdir("/dev/fd")):
        with contextlib.suppress(OSError):  # the listing's own is closed by now
            status = os.fstat(descriptor)
            files.add((descriptor, status.st_dev, status.st_ino))
    return files


def delivered():
    return Path("sink").read_text().splitlines() if os.path.exists("sink") else []


@slow
def test_the_plugin_hears_the_run_in_another_process_and_nothing_is_left_behind(caplog, monkeypatch):
    live = Recorder()
    hooks = Hooks([live, relay()], params={"lr": 0.1})
    monkeypatch.setenv("TRAINHOOKS_PLUGINS", "journal")
    fault("chatter")
    threads, files = set(threading.enumerate()), open_files()
    train(hooks, each=lambda iteration: iteration == 2 and wait_until(lambda: len(delivered()) > 3))
    assert delivered() == live.trace()
    assert f'"pid": {os.getpid()},' not in Path("sink.built").read_text()
    assert caplog.messages == ["tests.relay.sinks:Sink: a word from the helper"]
    # What earlier tests left may go away meanwhile.
    assert set(threading.enumerate()) <= threads
    assert open_files() <= files
    assert not helpers_of()
    assert not os.path.exists("journals")


@slow
@pytest.mark.parametrize("name", ["fail", "raise"])
def test_a_call_that_raises_is_repeated_until_it_returns(name, caplog):
    live, flag = Recorder(), fault(name)

    def each(iteration):
        if iteration == 4:
            wait_until(lambda: "events wait on disk" in caplog.text)
            flag.unlink()

    train(Hooks([live, relay()]), each=each)
    assert delivered() == live.trace()
    assert "finishes the job" not in caplog.text


@slow
@pytest.mark.parametrize("name", ["fail", "hang"])
def test_at_the_deadline_the_printed_command_delivers_the_rest_and_only_the_rest(name, caplog):
    live, plugin = Recorder(), relay({"label": "2024", "api_key": "swordfish"}, deadline=1)

    def each(iteration):
        if iteration == 2:
            wait_until(lambda: delivery_of(plugin.path)["lines"] == 5)
            fault(name)
            assert "swordfish" not in str([helper.cmdline() for helper in helpers_of()])

    train(Hooks([live, plugin]), each=each)
    assert not helpers_of()
    assert "15 of 20 events are not delivered" in caplog.text
    assert "leaves out the secret api_key" in caplog.text
    assert "swordfish" not in caplog.text + str(delivery_of(plugin.path))

    os.remove(f"sink.{name}")
    for _ in range(2):
        run_command(printed_command(caplog))
    trace = live.trace()
    assert delivered() == [*trace[:5], "e0 i0 run_start fit", "e1 i0 epoch_start", *trace[5:]]
    assert '"label": "2024"' in Path("sink.built").read_text()


@slow
def test_a_dead_helper_is_reported_and_replaced(caplog):
    plugin = relay()

    def each(iteration):
        if iteration == 2:
            wait_until(lambda: delivery_of(plugin.path)["lines"] == 5)
            helpers_of()[0].kill()

    train(Hooks([plugin]), each=each)
    assert "its helper process died with exit code -9; another takes over" in caplog.text
    assert {f"i{n}" for n in range(1, 7)} == {line.split()[1] for line in delivered() if "batch" in line}
    assert delivery_of(plugin.path)["done"]


@slow
def test_a_helper_that_keeps_dying_leaves_the_command(caplog):
    def kill_until_given_up():
        for helper in helpers_of():
            helper.kill()
        return "training goes on" in caplog.text

    train(Hooks([relay()]), each=lambda iteration: wait_until(kill_until_given_up))
    run_command(printed_command(caplog))
    assert delivered()[-1] == "e2 i6 run_end completed"


@slow
def test_a_refusal_fails_the_start_if_that_waits_and_is_reported_if_not(caplog):
    fault("refuse")
    with pytest.raises(ConfigError, match=r"the key \*\*\* is wrong"):
        train(Hooks([relay({"api_key": "swordfish"}, start_timeout=60)]))
    assert not helpers_of()
    train(Hooks([relay()]))
    assert "is wrong" in caplog.text
    assert printed_command(caplog)


@slow
def test_one_journal_has_one_helper_at_a_time():
    plugin = relay(start_timeout=60)
    with Hooks([plugin]).loop():
        assert "another helper" in run_command(delivery_of(plugin.path)["command"], status=1).stderr


@slow
def test_a_replay_into_a_relay_says_whether_it_was_delivered(caplog):
    assert replay(VERSION_1, [relay()])["Relay"].failures == 0
    assert delivered() == recorded(VERSION_1).trace()
    fault("fail")
    assert replay(VERSION_1, [relay(deadline=0.2)])["Relay"].failures == 1
    assert printed_command(caplog)


VICTIM = """
import itertools, os, sys, time
from tests.relay.sinks import Sink
from trainhooks import Hooks, Relay

hooks = Hooks([Relay(Sink, {"path": "sink"}, directory="out", deadline=float(sys.argv[1]), start_timeout=60)])
with hooks.loop() as loop:
    if (worker := os.fork()) == 0:  # like a data worker, it holds the helper's pipe open
        time.sleep(120)
        os._exit(0)
    print(worker, flush=True)
    for iteration in loop.iterations(itertools.count(1)):
        loop.log_metrics({"loss": 1 / iteration})
        print(iteration, flush=True)
        time.sleep(0.0005)
"""


def kill_in_mid_run(seed, *, with_helper, deadline=60):
    """Returns how many `log_metrics` calls had returned, once the helper is gone too."""
    with subprocess.Popen([sys.executable, "-c", VICTIM, str(deadline)], stdout=subprocess.PIPE) as victim:
        worker = int(victim.stdout.readline())
        try:
            (helper,) = helpers_of(victim.pid)
            logged = [victim.stdout.readline() for _ in range(random.Random(seed).randrange(1, 1500))]
            victim.kill()
            if with_helper:
                helper.kill()
            wait_until(lambda: not is_running(helper))
        finally:
            victim.kill()
            os.kill(worker, signal.SIGKILL)
        return max(map(int, b"".join([*logged, victim.stdout.read()]).split()))


@slow
@pytest.mark.parametrize("with_helper", [False, True])
@pytest.mark.parametrize("seed", range(2))
def test_after_kill_9_every_metric_whose_hook_returned_is_recovered(seed, with_helper):
    count = kill_in_mid_run(seed, with_helper=with_helper)
    (journal,) = Path("out").glob("*.jsonl")
    recorder = recorded(journal)
    assert recorder.series("loss")[:count] == losses(count)
    assert recorder.trace()[-1].endswith("run_end interrupted")
    if with_helper:
        run_command(delivery_of(journal)["command"])
    assert set(delivered()) >= set(recorder.trace()[:-1])
    assert delivered()[-1].endswith("run_end interrupted")


@slow
def test_a_stuck_helper_outlives_a_killed_run_only_until_the_deadline():
    fault("hang")
    kill_in_mid_run(0, with_helper=False, deadline=0.5)
    (journal,) = Path("out").glob("*.jsonl")
    assert not delivery_of(journal)["done"]


@slow
def test_ctrl_c_spares_the_helper():
    script = (
        "import os, signal; from tests.relay.test_relay import *\n"
        "signal.signal(signal.SIGINT, signal.default_int_handler)\n"  # a shell's background job ignores it
        "train(Hooks([relay(start_timeout=60)]), each=lambda i: i == 5 and os.killpg(0, signal.SIGINT))"
    )
    done = run_python("-c", script, status=-signal.SIGINT, start_new_session=True)
    assert "died" not in done.stderr
    assert delivered()[-1].endswith("run_end interrupted KeyboardInterrupt")


def test_the_job_rides_in_checkpoints_and_pickles_unless_it_is_fixed():
    first, second, fixed = relay(), relay(), relay(job="baseline")
    assert pickle.loads(pickle.dumps(first)).job == first.job != second.job
    for plugin in (second, fixed):
        plugin.load_state_dict(first.state_dict())
    assert (second.job, fixed.job) == (first.job, "baseline")
    for state in ({"version": 3, "job": "a"}, {"version": 2, "job": "a"}, {"version": 1, "job": "../a"}):
        with pytest.raises(StateError, match="damaged"):
            second.load_state_dict(state)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: Relay(Recorder()), r"write Relay\(Recorder"),
        (lambda: Relay(type("Mine", (), {"__module__": "__main__"})), "cannot import Mine"),
        (lambda: Relay("jurnal"), "Did you mean 'journal'"),
        (lambda: Relay(Sink), "needs the option 'path'"),
        (lambda: relay({"lable": ""}), "Did you mean 'label'"),
        (lambda: relay({"label": object()}), "'label' cannot be sent"),
        (lambda: relay(deadline=float("nan")), "'deadline' must be"),
        (lambda: relay(job="a/b"), "'job' must be"),
    ],
)
def test_mistakes_are_refused_in_the_constructor(build, message):
    with pytest.raises(ConfigError, match=message):
        build()


@slow
def test_the_contract():
    check_plugin(relay)


@slow
def test_the_helper_starts_after_a_chdir_when_python_was_found_by_a_relative_path():
    folder, python = os.path.split(sys.executable)
    script = (
        "import os, trainhooks; os.mkdir('outputs'); os.chdir('outputs')\n"
        "from tests.relay.test_relay import *; train(Hooks([relay()]))"
    )
    run_python("-c", script, python=python, env={**os.environ, "PATH": os.path.relpath(folder)})
    os.chdir("outputs")
    assert delivered()[-1].endswith("run_end completed")


@slow
def test_the_helper_sits_out_signals_from_its_first_moment(caplog):
    def each(iteration):
        for number in (signal.SIGTERM, signal.SIGUSR1, signal.SIGHUP):
            helpers_of()[0].send_signal(number)
        wait_until(lambda: iteration != 3 or delivered())

    train(Hooks([relay(), TimeLimit(signals=["SIGHUP"])]), each=each)
    assert (delivered()[-1], caplog.messages) == ("e2 i6 run_end completed", [])


@slow
def test_the_printed_command_holds_no_raw_escape_and_still_works(caplog):
    train(Hooks([relay(directory="logs\x1b[2J", deadline=0)]))
    assert "\x1b" not in "".join(caplog.messages)
    arguments = printed_command(caplog).partition(" ")[2]
    subprocess.run(["bash", "-c", f"{sys.executable} -m trainhooks.cli {arguments}"], check=True)
    assert delivered()[-1] == "e2 i6 run_end completed"
