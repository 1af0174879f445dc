import json
import math
import shutil
import sys
import tempfile
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.journal.jobs import evaluate, fit
from tests.support.tracking import VERSION_1, recorded
from trainhooks import Hooks, JournalError, read_history
from trainhooks._journal import scan
from trainhooks._journal.lineage import Lineage
from trainhooks._journal.reader import JournalReader
from trainhooks.plugins.journal import Journal

actions = st.tuples(
    st.sampled_from(["resume", "kill", "test", "rename", "fresh"]), st.integers(0, 99), st.integers(0, 4)
)


@pytest.mark.slow
@settings(max_examples=40)
@given(st.lists(actions, max_size=7))
def test_any_tree_of_crashes_and_resumes_gives_the_line_of_a_simple_model(script):
    """In the model, a checkpoint carries every point that led to it, and each point has its run's number."""
    with tempfile.TemporaryDirectory() as folder:
        saved, newest, tests = [], {}, []
        for number, (action, choice, length) in enumerate([("fresh", 0, 3), *script]):
            job, points, state = (number, [], None) if action == "fresh" else saved[choice % len(saved)]
            journal = Journal(folder)
            if action == "test":
                evaluate(state, number, [journal], name=f"job {job}")
                tests.append((points[-1], number))
                continue
            job = number if action == "rename" else job
            until, options = len(points) + length, {"plugins": [journal], "name": f"job {job}"}
            _, checkpoints = fit(until, checkpoint=state, loss=lambda _, n=number: n, crash=True, **options)
            for iteration, state in checkpoints.items():
                points = [*points, (iteration, number)]
                saved.append((job, points, state))
            newest[f"job {job}"] = points
            if action == "kill":
                journal.path.write_bytes(journal.path.read_bytes()[:-20])
        histories = read_history(folder)
    assert [(history.name, history.series("loss")) for history in histories] == list(newest.items())
    for history, points in zip(histories, newest.values(), strict=True):
        expected = sorted((point[0], number) for point, number in tests if point in points)
        assert history.series("accuracy", "test") == expected


def test_a_job_has_its_newest_fits_status_and_params_and_each_run_counts_once():
    first, checkpoints = fit(3, crash=True, params={"lr": 1, "a": 1}, name="base")
    fit(4, checkpoint=checkpoints[2], params={"lr": 2}, name="base")
    evaluate(checkpoints[1], 0.5, params={"lr": 3, "b": 1}, name="base")
    shutil.copytree("journals", "copies")
    (history,) = read_history("journals", "copies")
    assert (history.job_id, history.name, history.status) == (first.id, "base", "completed")
    assert history.params == {"lr": 2, "a": 1, "b": 1}
    assert history.metrics == [("train", "loss"), ("test", "accuracy")]
    assert history.series("loss") == [(1, 1), (2, 2), (3, 3), (4, 4)]


@pytest.mark.slow
def test_to_pandas():
    table = read_history(VERSION_1)[0].to_pandas()
    assert list(table) == ["iteration", "step", "epoch", "time", "stage", "name", "value"]
    assert table.values.tolist()[2] == [2, 2, 1, 1798194533.0, "val", "accuracy", 0.875]
    assert table.name.tolist() == ["loss", "loss", "accuracy", "floor", "loss"]
    fit(0)
    assert read_history("journals")[0].to_pandas().shape == (0, 7)


def as_released(folder):
    for path in Path(folder).glob("*.jsonl"):
        added = {"step", "total_iterations", "job_id", "parent_id", "name", "process"}
        records = [json.loads(line) for line in path.read_text().splitlines()]
        records[0]["version"] = 1
        path.write_text("".join(json.dumps({k: r[k] for k in r if k not in added}) + "\n" for r in records))


def test_released_journals_are_joined_as_far_as_they_tell():
    first, checkpoints = fit(3, loss=lambda _: 1, crash=True, params={"lr": 1})
    fit(3, loss=lambda _: 2, params={"lr": 2})
    _, later = fit(4, checkpoint=checkpoints[2], loss=lambda _: 3, params={"lr": 1})
    evaluate(later[4], 0.5, params={"lr": 1})
    fit(2, checkpoint=checkpoints[1], loss=lambda _: 4, params={"lr": 3})  # either job could be its own
    as_released("journals")
    histories = read_history("journals")
    assert [[value for _, value in one.series("loss")] for one in histories] == [[1, 1, 3, 3], [2, 2, 2], [4]]
    assert (histories[0].job_id, histories[0].series("accuracy", "test")) == (first.id, [(4, 0.5)])


def test_a_missing_parent_is_warned_of(caplog):
    _, checkpoints = fit(3, plugins=[])
    fit(4, checkpoint=checkpoints[2])
    assert read_history("journals")[0].series("loss") == [(3, 3), (4, 4)]
    assert "parent's journal is missing" in caplog.text


@pytest.mark.parametrize("library", ["orjson", "json"])
@pytest.mark.parametrize("chunk", [1, 700, 1 << 20])
def test_reading_in_bulk_gives_what_a_replay_gives(library, chunk, monkeypatch):
    monkeypatch.setattr(scan, "_CHUNK_BYTES", chunk)
    if library == "json":
        monkeypatch.setitem(sys.modules, "orjson", None)
        monkeypatch.setattr(scan, "fastest_loads", scan.fastest_loads.__wrapped__)
    with Hooks([journal := Journal()]).loop() as loop:
        for i in loop.iterations(range(30)):
            extra = {"\ud800": -i} if i % 3 == 0 else {"lr": 1e-300 * i} if i % 5 == 0 else {}
            loop.log_metrics({"loss": {7: math.nan, 9: math.inf}.get(i, 1 / (i + 1)), **extra})
        loop.log_metrics({"loss": 5})
    (history,), recorder = read_history("journals"), recorded(journal.path)
    for name in ("loss", "lr", "\ud800"):
        assert repr(history.series(name)) == repr(recorder.series(name))


@pytest.mark.parametrize(
    ("old", "new"), [(b"0.5}", b'"high"}'), (b'"iteration":2', b'"iteration":2.5'), (b"0.5}", b"0.5")]
)
def test_damage_among_the_common_lines_is_reported_with_its_line(old, new):
    Path("a.jsonl").write_bytes(VERSION_1.read_bytes().replace(old, new, 1))
    with pytest.raises(JournalError, match=r"a\.jsonl, line 6"):
        read_history(".")


def test_a_line_that_is_finished_while_it_is_read_is_no_damage(monkeypatch):
    data, check = VERSION_1.read_bytes(), JournalReader.check

    def check_and_write_on(reader, raw, line):
        if not raw.endswith(b"\n"):
            Path("a.jsonl").write_bytes(data)
        return check(reader, raw, line)

    monkeypatch.setattr(JournalReader, "check", check_and_write_on)
    for read in (lambda path: read_history(path)[0], recorded):
        Path("a.jsonl").write_bytes(data[: data.index(b"0.5}")])
        assert read("a.jsonl").series("loss") == [(1, 0.75)]


def test_a_folder_without_journals_is_refused():
    with pytest.raises(JournalError, match=r"no \.jsonl file"):
        read_history(".")


def test_a_line_for_one_relays_helper_is_in_no_history_and_no_replay():
    with Hooks([journal := Journal()], params={"lr": 1}).loop() as loop:
        loop.log_metrics({"loss": 1})
        journal.on_params(loop.run, {"own": 1})
        journal.on_metrics(loop.run, {"loss": 2}, "train", "summary", 0, 0)
    (history,) = read_history("journals")
    assert (history.params, history.series("loss")) == ({"lr": 1}, [(0, 1)])
    assert len(recorded(journal.path).events) == 4


def test_a_validation_that_a_resume_does_again_counts_once():
    hooks = Hooks(["journal"])
    with hooks.loop() as loop:
        for _ in loop.iterations(range(2)):
            loop.log_metrics({"loss": 1})
        loop.log_metrics({"accuracy": 1, "f1": 1}, stage="val")
    hooks.load_state_dict(hooks.state_dict())
    with hooks.loop() as loop:
        loop.log_metrics({"accuracy": 2}, stage="val")
    (history,) = read_history("journals")
    assert (history.series("accuracy", "val"), history.series("f1", "val")) == ([(2, 2)], [(2, 1)])


def test_a_jump_into_a_journal_misses_no_record(monkeypatch):
    monkeypatch.setattr("trainhooks._journal.reader._SEEK_BYTES", 300)
    fit(40)
    (entry,) = Lineage(Path("journals").iterdir()).runs.values()
    with JournalReader(entry.path) as reader:
        records = list(reader)[1:]
    for since in range(42):
        assert list(entry.records(since)) == [one for one in records if one["iteration"] >= since]
    assert entry.last == records[-1]
