import math
import os

import pytest

from tests.support.tracking import VERSION_1, losses, printed_command, run_command, run_test, train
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
