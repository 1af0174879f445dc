"""A run's journals on disk: shared, with their artifacts, deleted, or out of room."""

import errno
import json
import os
import re
import shutil
from pathlib import Path

import pytest

from tests.support.processes import run_python
from tests.support.tracking import delivery_of, losses, recorded, run_command, train
from trainhooks import Hooks, JournalError, JournalWriter, hookimpl, replay
from trainhooks.plugins.journal import Journal


class Reader:
    def __init__(self):
        self.texts, self.counts = [], []

    @hookimpl
    def on_artifact(self, name, path):
        self.texts.append((name, Path(path).read_text()))

    @hookimpl
    def on_metrics(self, run):
        self.counts.append((run.iteration, run.step, run.total_iterations, run.job_id, run.name))


@pytest.fixture(params=["one file system", "two file systems"])
def can_link(request, monkeypatch):
    def refuse(*paths):
        raise OSError(errno.EXDEV, "Invalid cross-device link")

    if request.param == "two file systems":
        monkeypatch.setattr(os, "link", refuse)
    return request.param == "one file system"


def test_each_writer_has_the_whole_run_and_its_artifacts_also_in_a_moved_folder(can_link):
    writers, live = [Journal("a"), JournalWriter("b")], Reader()
    with Hooks([*writers, live], name="base").loop() as loop:
        for _ in loop.epochs(2):
            for _ in loop.iterations(range(2)):
                loop.log_metrics({"loss": 1.0})
        loop.log_text("../note", "hello")
    assert writers[0].path.samefile(writers[1].path) == can_link
    for writer in writers:
        shutil.move(writer.path.parent, "moved")
        replay(Path("moved", writer.path.name), [again := Reader()])
        assert again.texts == [("../note", "hello")]
        assert again.counts[-1] == live.counts[-1] == (4, 4, 4, loop.run.id, "base")
        shutil.rmtree("moved")


def test_a_subclass_that_writes_other_lines_has_its_own_file():
    class Quiet(JournalWriter):
        @hookimpl
        def on_metrics(self):
            pass

    train(Hooks([quiet := Quiet("a"), journal := Journal()]))
    assert (recorded(quiet.path).series("loss"), recorded(journal.path).series("loss")) == ([], losses(6))


def test_an_artifact_outside_the_journals_folder_is_refused_and_a_missing_one_is_left_out(caplog):
    with Hooks([journal := Journal()]).loop() as loop:
        loop.log_text("note", "hello")
    Path("private").write_text("mine")
    text, (stored,) = journal.path.read_text(), Path("journals").rglob("note.txt")
    for path in ("../private", os.path.abspath("private")):
        journal.path.write_text(text.replace(str(stored.relative_to("journals")), path))
        with pytest.raises(JournalError, match=r"line 2: .*out of the journal's folder"):
            replay(journal.path, [Reader()])
    journal.path.write_text(text)
    stored.unlink()
    replay(journal.path, [reader := Reader()])
    assert (reader.texts, "its file is gone" in caplog.text) == ([], True)
    stored.symlink_to(os.path.abspath("private"))
    with pytest.raises(JournalError, match="out of the journal's folder"):
        replay(journal.path, [Reader()])


def test_a_journal_deleted_in_mid_run_is_written_again(caplog):
    writers = [Journal("a"), JournalWriter("b")]
    train(Hooks(writers), each=lambda iteration: iteration == 2 and shutil.rmtree("a"))
    assert "deleted" in caplog.text
    for writer in writers:
        assert recorded(writer.path).series("loss") == losses(6)
        assert recorded(writer.path).trace()[-1].endswith("completed")


STILL_FULL = """
import resource
from tests.relay.sinks import Sink
from tests.support.tracking import train
from trainhooks import Hooks, Relay

def each(iteration):
    if iteration == 1:  # the helper has started, and keeps its room
        resource.setrlimit(resource.RLIMIT_FSIZE, (15_000, resource.RLIM_INFINITY))
train(Hooks([Relay(Sink, {"path": "sink"}, directory="out")]), batches=50, each=each)
"""


@pytest.mark.slow
def test_a_disk_still_full_at_the_end_is_owned_up_to_and_the_rest_is_kept_elsewhere():
    errors = run_python("-c", STILL_FULL, env={**os.environ, "TMPDIR": os.getcwd()}).stderr
    (journal,), (tail,) = Path("out").glob("*.jsonl"), Path().glob("*.tail")
    lost = 2 + 2 * (3 + 2 * 50) - journal.read_bytes().count(b"\n")
    assert f"lacks {lost} events" in errors and tail.name in errors and "They are on disk" not in errors
    assert json.loads(run_command(f"trainhooks show --json {journal}").stdout)[0]["lost"] == lost > 0
    command = delivery_of(journal)["command"]
    assert f"{lost} events" in run_command(command, status=1).stderr

    with open(journal, "ab") as file:
        file.write(tail.read_bytes())
    assert "Everything is delivered." in run_command(command).stdout
    assert len(re.findall("batch loss", Path("sink").read_text())) == 100
