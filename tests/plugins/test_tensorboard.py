import math
import os
import shutil
from pathlib import Path

import pytest

from tests.journal.jobs import fit
from tests.support.tracking import (
    VERSION_1,
    helpers_of,
    losses,
    printed_command,
    run_command,
    run_test,
    train,
    wait_until,
)
from trainhooks import ConfigError, Hooks, replay
from trainhooks.plugins.tensorboard import TensorBoard
from trainhooks.testing import check_plugin


def read(job):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    return EventAccumulator(f"tensorboard/{job}", size_guidance={"scalars": 0}).Reload()


def assert_losses(board, count):
    events = board.Scalars("train/loss")
    assert [(event.step, pytest.approx(event.value)) for event in events] == losses(count)


@pytest.mark.slow
def test_a_fit_its_resume_and_its_test_are_one_run():
    first, second = (Hooks([TensorBoard(deadline=90)]) for _ in range(2))
    train(first)
    second.load_state_dict(first.state_dict())
    train(second, epochs=3)
    run_test(second)
    job = first.plugin("tensorboard").job
    assert sorted(os.listdir("tensorboard")) == sorted([job, "journals"])
    board = read(job)
    assert_losses(board, 9)
    assert [(event.step, event.value) for event in board.Scalars("val/loss")] == [(3, -1), (6, -2), (9, -3)]
    assert [(event.step, event.value) for event in board.Scalars("test/loss")] == [(9, 0.25)]


@pytest.mark.slow
def test_a_replay_keeps_times_params_and_nan():
    from tensorboard.plugins.hparams import metadata

    replay(VERSION_1, [TensorBoard(job="old", deadline=90)])
    board = read("old")
    events = board.Scalars("train/loss")
    assert [event.wall_time for event in events] == [1798194531, 1798194532, 1798194535]
    assert math.isnan(events[-1].value)
    content = board.PluginTagToContent("hparams")[metadata.SESSION_START_INFO_TAG]
    params = metadata.parse_session_start_info_plugin_data(content).hparams
    assert (params["lr"].number_value, params["model/widths"].string_value) == (0.1, "[4, 2]")


@pytest.mark.slow
def test_the_printed_command_finishes_the_job(caplog):
    train(Hooks([TensorBoard(job="007", deadline=0)]))
    run_command(printed_command(caplog), cwd="/")
    assert_losses(read("007"), 6)


def test_a_remote_folder_is_refused():
    with pytest.raises(ConfigError, match="on this machine"):
        TensorBoard("s3://bucket/logs")


@pytest.mark.slow
def test_the_contract(caplog):
    check_plugin(lambda: TensorBoard(deadline=90))
    assert "not delivered" not in caplog.text


def curve(folder, name="train/loss"):
    return [(event.step, event.value) for event in read(folder).Scalars(name)]


def board():
    return [TensorBoard(job="job", deadline=90)]


@pytest.mark.slow
def test_only_the_surviving_line_is_left_through_a_tree_of_resumes():
    _, first = fit(4, loss=lambda _: 1, crash=True, plugins=board())
    fit(3, checkpoint=first[2], loss=lambda _: 2, plugins=board())
    assert curve("job") == [(1, 1), (2, 1), (3, 2)]
    fit(5, checkpoint=first[4], loss=lambda _: 3, plugins=board())
    assert curve("job") == [(1, 1), (2, 1), (3, 1), (4, 1), (5, 3)]
    # The dashboard's own reader knows nothing of purges, so no file of dead points may be left for it.
    assert sum(bool(path.stat().st_size) for path in Path("tensorboard/job").glob("*tfevents*")) == 1


@pytest.mark.slow
def test_without_the_journals_the_old_points_stay_and_the_dead_ones_are_hidden():
    _, first = fit(4, loss=lambda _: 1, crash=True, plugins=board())
    shutil.rmtree("tensorboard/journals")
    _, second = fit(4, checkpoint=first[2], loss=lambda _: 2, plugins=board())
    fit(4, checkpoint=second[3], loss=lambda _: 3, plugins=board())
    assert curve("job") == [(1, 1), (2, 1), (3, 2), (4, 3)]


@pytest.mark.slow
def test_an_older_checkpoints_validation_goes_beside_the_curves_and_its_test_among_them():
    hooks = Hooks(board())
    train(hooks, epochs=1)
    older = hooks.state_dict()
    hooks.load_state_dict(older)
    train(hooks, epochs=2)
    for kind, stage in (("validate", "val"), ("test", "test")):
        hooks.load_state_dict(older)
        with hooks.loop(kind) as loop:
            loop.log_metrics({"loss": 9}, stage=stage)
    assert curve("job", "val/loss") == [(3, -1), (6, -2)]
    assert curve("job/validate-at-3", "val/loss") == curve("job", "test/loss") == [(3, 9)]


def test_an_event_file_that_is_deleted_in_mid_run_is_written_again(caplog):
    from trainhooks.plugins.tensorboard._writer import Writer

    writer = Writer(log_dir="tensorboard", job="job")
    with Hooks([writer]).loop() as loop:
        for iteration, loss in loop.iterations(losses(4)):
            loop.log_metrics({"loss": loss})
            if iteration == 3:
                writer.flush()
                shutil.rmtree("tensorboard")
    assert_losses(read("job"), 4)
    assert "deleted in mid-run" in caplog.text


@pytest.mark.slow
def test_a_rewrite_is_safe_from_a_kill_and_an_open_reader_follows_it():
    _, first = fit(4, loss=lambda _: 1, crash=True, plugins=board())
    reader = read("job")
    hooks = Hooks([TensorBoard(job="job", deadline=0)])
    hooks.load_state_dict(first[2])
    with hooks.loop():
        wait_until(lambda: list(Path("tensorboard/job").glob("unfinished*")))
        helpers_of()[0].suspend()
    assert curve("job") == [(step, 1) for step in range(1, 5)]
    fit(3, checkpoint=first[2], loss=lambda _: 2, plugins=board())
    followed = [(event.step, event.value) for event in reader.Reload().Scalars("train/loss")]
    assert followed == curve("job") == [(1, 1), (2, 1), (3, 2)]


@pytest.mark.slow
def test_a_damaged_journal_costs_no_point(caplog):
    _, first = fit(4, loss=lambda _: 1, crash=True, plugins=(plugins := board()))
    path = plugins[0].path
    path.write_bytes(path.read_bytes().replace(b'"loss"', bytes(6), 1))
    fit(3, checkpoint=first[2], loss=lambda _: 2, plugins=board())
    assert curve("job") == [(1, 1), (2, 1), (3, 2)]
    assert "an earlier journal is damaged" in caplog.text
