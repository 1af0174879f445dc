import contextlib
import json
import math
import os
import pickle
import sys
import tempfile
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.processes import run_python
from tests.support.tracking import VERSION_1, losses, recorded, run_test, train
from trainhooks import ConfigError, Hooks, JournalError, hookimpl, replay
from trainhooks._journal.reader import JournalReader
from trainhooks.plugins.journal import Journal
from trainhooks.testing import Recorder, check_plugin

LINES = VERSION_1.read_bytes().splitlines(keepends=True)


def saved(*lines):
    path = Path("edited.jsonl")
    path.write_bytes(b"".join(lines))
    return path


class RunWatcher:
    """What `run` says at each event that carries counters of its own."""

    def __init__(self):
        self.seen = []

    @hookimpl
    def on_metrics(self, run):
        self.seen.append((run.id, run.kind, run.resumed, run.iteration, run.epoch, run.stop_reason))

    @hookimpl
    def on_epoch_end(self, run):
        self.on_metrics(run)

    @hookimpl
    def on_run_end(self, run):
        self.on_metrics(run)


def test_a_version_1_journal_replays():
    recorder = recorded(VERSION_1)
    assert recorder.trace() == [
        "e0 i0 run_start fit",
        "e0 i0 params lr=0.1 model/widths=[4, 2] clip=inf seed=18446744073709551616 $cost=NaN note=café "
        "resume=None",
        "e1 i0 epoch_start",
        "e1 i1 metrics train batch loss=0.75",
        "e1 i1 iteration_end",
        "e1 i2 metrics train batch loss=0.5",
        "e1 i2 iteration_end",
        "e1 i2 metrics val summary accuracy=0.875 floor=-inf",
        "e1 i2 checkpoint checkpoints/epoch-1.pt",
        "e1 i2 epoch_end",
        "e2 i2 epoch_start",
        "e2 i3 metrics train batch loss=nan",
        "e2 i3 iteration_end",
        "e2 i3 run_end failed FloatingPointError: loss is NaN",
    ]
    (run,) = recorder.runs
    assert (run.framework, run.world_size, run.native, run.time) == ("ignite", 2, None, 1798194595.5)


def test_the_writer_only_adds_to_version_1():
    journal = Journal()
    replay(VERSION_1, [journal])
    written, kept = (
        [json.loads(line) for line in path.read_bytes().splitlines()] for path in (journal.path, VERSION_1)
    )
    added = {"version": 2, "job_id": kept[0]["id"], "parent_id": None, "name": None, "process": None}
    kept = [{**record, "step": record["iteration"]} for record in [{**kept[0], **added}, *kept[1:]]]
    assert written == [*kept[:-1], {**kept[-1], "plugins": {}}]


texts = st.text(st.characters(), max_size=6) | st.sampled_from(
    ["NaN", "$float", "$$int", "%s", '"\\\n', "\ud800"]
)
values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | texts,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(texts, inner, max_size=2).map(lambda d: [d]),
    max_leaves=5,
)
metrics = st.dictionaries(texts, st.floats(), max_size=3)
steps = st.one_of(
    st.tuples(st.just("batch"), metrics),
    st.tuples(st.just("summary"), metrics, texts.filter(bool)),
    st.tuples(st.just("params"), st.dictionaries(texts, values, max_size=3)),
    st.tuples(st.sampled_from(["epoch", "checkpoint"])),
    st.tuples(st.sampled_from(["stop", "fail"]), texts),
)


def perform(hooks, script):
    with contextlib.suppress(ArithmeticError), hooks.loop() as loop:
        loop.start_epoch()
        for action, *details in script:
            if action == "batch":
                loop.log_metrics(details[0], scope="batch")
                loop.end_iteration()
            elif action == "summary":
                loop.log_metrics(*details)
            elif action == "params":
                loop.log_params(*details)
            elif action == "epoch":
                loop.start_epoch()
            elif action == "checkpoint":
                loop.log_checkpoint(".")
            elif action == "stop":
                loop.run.stop(*details)
            else:
                raise OverflowError(*details)


def refuse_constant(name):
    raise AssertionError(f"{name} is not JSON")


@pytest.mark.slow
@settings(max_examples=40)
@given(st.lists(steps, max_size=6))
def test_any_run_comes_back_as_it_was_and_may_be_cut_anywhere(script):
    with tempfile.TemporaryDirectory() as folder:
        live, again = (Recorder(), RunWatcher()), (Recorder(), RunWatcher())
        journal = Journal(folder)
        perform(Hooks([*live, journal], strict=True), script)
        replay(journal.path, again)
        assert repr(again[0].events) == repr(live[0].events)
        assert again[1].seen == live[1].seen

        data = journal.path.read_bytes()
        for line in data.splitlines():
            json.loads(line, parse_constant=refuse_constant)
        with JournalReader(journal.path) as reader:
            records = [repr(record) for record in reader]
        for size in reversed(range(len(data))):
            os.truncate(journal.path, size)
            with JournalReader(journal.path) as reader:
                assert [repr(record) for record in reader] == records[: data.count(b"\n", 0, size + 1)]


@pytest.mark.slow
def test_a_journal_cut_at_any_byte_replays_its_whole_events_and_an_interrupted_end():
    data, whole = VERSION_1.read_bytes(), recorded(VERSION_1).trace()
    path = saved(data)
    from trainhooks._journal.replay import feed  # `replay`, less the search for entry points

    for size in reversed(range(len(data) - 1)):
        os.truncate(path, size)
        recorder = Recorder()
        feed({"recorder": recorder}, JournalReader(path))
        trace, count = recorder.trace(), data.count(b"\n", 0, size + 1)
        assert trace[:-1] == whole[:count]
        assert trace[-1].endswith("run_end interrupted") if count else trace == []


@pytest.mark.slow
def test_pandas_reads_a_journal():
    import pandas

    table = pandas.read_json(VERSION_1, lines=True)
    found = pandas.json_normalize(table[table.stage == "train"].metrics.tolist()).astype(float)
    assert found.loss.tolist() == pytest.approx([0.75, 0.5, math.nan], nan_ok=True)


def test_each_event_is_on_disk_when_its_hook_returns_and_synced_at_checkpoints_and_the_end(monkeypatch):
    journal, synced = Journal(), []

    def last_event():
        return json.loads(journal.path.read_bytes().splitlines()[-1])["event"]

    monkeypatch.setattr(os, "fsync", lambda descriptor: synced.append(last_event()))
    with Hooks([journal]).loop() as loop:
        for _ in loop.iterations([0]):
            loop.log_metrics({"loss": 1.0})
            assert last_event() == "metrics"
        loop.log_checkpoint(".")
    assert set(synced) == {"checkpoint", "run_end"}


def test_each_run_has_its_own_file_and_names_sort_by_time():
    hooks = Hooks([Journal("a/b")])
    run_test(hooks)
    train(hooks)
    files = list(Path("a/b").iterdir())
    assert sorted(recorded(path).runs[0].kind for path in files) == ["fit", "test"]
    for _ in range(2):
        replay(VERSION_1, [Journal("copies")])
    assert sorted(os.listdir("copies")) == [
        "20261225-102850500-fit-1acd67ca-2.jsonl",
        "20261225-102850500-fit-1acd67ca.jsonl",
    ]


def test_secrets_stay_out(monkeypatch):
    monkeypatch.setenv("SOME_API_KEY", "hunter2hunter2")
    journal = Journal()
    with pytest.raises(OSError), Hooks([journal], params={"password": "swordfish"}).loop() as loop:
        loop.run.stop("got hunter2hunter2")
        raise OSError("https://me:tiger@example.test refused hunter2hunter2")
    assert not any(word in journal.path.read_text() for word in ("hunter2", "swordfish", "tiger"))


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (b'{"event":"metrics","ti\n', "not valid JSON"),
        (b"\xff\xff\n", "not UTF-8"),
        (b"[1]\n", "not an object"),
        (b'{"event":"__init__"}\n', "known event"),
        (LINES[3].replace(b"0.75", b'"high"'), "'metrics'"),
        (LINES[3].replace(b'"iteration":1', b'"iteration":true'), "'iteration'"),
        (LINES[1].replace(b"0.1", b"[" * 50 + b"]" * 50), "'params'"),
        (b"[" * 100_000 + b"\n", "nested too deeply"),
        (b" " * (17 << 20) + b"\n", "16 MiB"),
        (LINES[0], "second run"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_damage_is_reported_with_file_and_line_and_the_plugins_hear_an_end(line, cause):
    recorder = Recorder()
    with pytest.raises(JournalError, match=f"edited.jsonl, line 6: .*{cause}"):
        replay(saved(*LINES[:5], line, *LINES[5:]), [recorder])
    assert recorder.trace()[-2:] == ["e1 i1 iteration_end", "e1 i1 run_end interrupted"]


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b'{"event":"run_start","version":3}\n', "version 3.*Upgrade"),
        (b"loss,accuracy", "Is this a trainhooks journal"),
        (LINES[3], "not a run_start"),
        (LINES[0].replace(b"1acd", b"../"), "'id'"),
        (b"".join(LINES).decode().encode("utf-16"), "UTF-16"),
        (b"".join(LINES).replace(b"\n", b"\r"), "carriage return"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_another_kind_of_file_is_refused_at_line_1(data, message):
    with pytest.raises(JournalError, match=f"line 1: .*{message}"):
        recorded(saved(data))


@pytest.mark.parametrize(
    "edit",
    [
        lambda data: b"\xef\xbb\xbf" + data,
        lambda data: data.replace(b"\n", b"\r\n"),
        lambda data: data.replace(b"\n", b"\n\n"),
        bytes.rstrip,
        lambda data: data.replace(rb"\u00e9", "é".encode()).replace(b'"epoch":', b'"extra": 1, "epoch": '),
    ],
)
def test_a_journal_saved_by_an_editor_reads_the_same(edit):
    assert recorded(saved(edit(VERSION_1.read_bytes()))).trace() == recorded(VERSION_1).trace()


def test_a_missing_file_is_named():
    with pytest.raises(JournalError, match=r"nowhere\.jsonl cannot be read"):
        recorded("nowhere.jsonl")


def test_the_error_is_a_stand_in_that_imports_nothing():
    class Keeper:
        @hookimpl
        def on_run_end(self, error):
            self.error = error

    keeper = Keeper()
    replay(VERSION_1, [keeper])
    assert not isinstance(keeper.error, FloatingPointError)
    assert repr(pickle.loads(pickle.dumps(keeper.error))) == "FloatingPointError('loss is NaN')"
    replay(saved(VERSION_1.read_bytes().replace(b"FloatingPointError", b"this.s")), [keeper])
    assert "this" not in sys.modules
    assert str(keeper.error) == "loss is NaN"


def test_in_a_replay_plugins_only_observe_and_their_errors_are_contained(monkeypatch):
    class Meddler:
        @hookimpl
        def on_iteration_end(self, run):
            run.log_metrics({"extra": 1.0})
            run.stop("enough")
            raise KeyError("x")

    monkeypatch.setenv("TRAINHOOKS_PLUGINS", "journal")
    recorder, meddler = Recorder(), Meddler()
    stats = replay(VERSION_1, [meddler, recorder])
    assert recorder.trace() == recorded(VERSION_1).trace()
    assert {name: stats.failures for name, stats in stats.items()} == {"Meddler": 3, "Recorder": 0}
    meddler.critical = True
    with pytest.raises(KeyError):
        replay(VERSION_1, [meddler, recorder])
    recorder.check()


def test_a_directory_that_cannot_be_made_fails_the_start():
    Path("taken").touch()
    with pytest.raises(ConfigError, match="no journal can be written in taken"):
        train(Hooks([Journal("taken")]))


FULL_DISK = """
import resource, sys
import trainhooks._journal.file
from tests.support.tracking import train
from trainhooks import Hooks

trainhooks._journal.file.MAX_BACKLOG_BYTES = int(sys.argv[1])
def each(iteration):
    size = {5: 2000, 80: resource.RLIM_INFINITY}.get(iteration)
    if size:
        resource.setrlimit(resource.RLIMIT_FSIZE, (size, resource.RLIM_INFINITY))
train(Hooks(["journal"]), batches=50, each=each)
"""


@pytest.mark.slow
def test_a_full_disk_is_reported_and_nothing_is_lost_if_room_is_made():
    done = run_python("-c", FULL_DISK, 1 << 20)
    assert "Make room" in done.stderr
    recorder = recorded(next(Path("journals").iterdir()))
    assert recorder.series("loss") == losses(100)
    assert recorder.trace()[-1] == "e2 i100 run_end completed"


@pytest.mark.slow
def test_events_lost_to_a_full_disk_are_counted():
    done = run_python("-c", FULL_DISK, 1000)
    records = [json.loads(line) for line in next(Path("journals").iterdir()).read_bytes().splitlines()]
    assert len(records) + records[-1]["lost"] == 2 + 2 * (3 + 2 * 50)
    assert f"lacks {records[-1]['lost']} events" in done.stderr


def test_the_contract():
    check_plugin(Journal)
