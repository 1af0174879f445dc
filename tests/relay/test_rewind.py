"""`rewind="auto"`: a resume that repeats iterations stays in its run, unless it contradicts them."""

import contextlib
import json
import math
import shutil
from pathlib import Path

import pytest

from tests.journal.jobs import fit
from tests.relay.sinks import Historian
from trainhooks import Hooks, Relay
from trainhooks._relay.repeats import _agree

slow = pytest.mark.slow


def historian(options=(), **settings):
    return [Relay(Historian, {"path": "past", "rewind": "auto", **dict(options)}, deadline=90, **settings)]


def runs():
    """The points of each run in the tracker."""
    found = {}
    for key, _, points in map(json.loads, Path("past").read_text().splitlines()):
        found.setdefault(key, []).extend(map(tuple, points))
    return list(found.values())


def line(*values):
    return list(enumerate(values, 1))


@pytest.mark.parametrize(
    ("series", "old", "new", "agrees"),
    [
        (("train", "loss", "batch"), 1.0, 1.009, True),
        (("train", "g_Loss", "batch"), 1.0, 1.02, False),
        (("train", "loss", "batch"), math.nan, math.nan, True),
        (("train", "loss", "batch"), math.nan, 1.0, False),
        (("val", "accuracy", "summary"), 0.81231, 0.81234, True),
        (("val", "accuracy", "summary"), 0.8123, 0.8124, False),
        (("val", "loss", "summary"), 0.81234999, 0.81235001, True),
        (("val", "runtime", "summary"), 1.0, 2.0, True),
        (("train", "loss", "summary"), 1.0, 2.0, True),  # a mean over part of an epoch
    ],
)
def test_what_agrees(series, old, new, agrees):
    assert _agree(series, new, old) == agrees


@slow
def test_exact_resumes_send_each_point_once_also_after_one_that_died_early(caplog):
    _, first = fit(6, crash=True, plugins=historian())
    _, second = fit(4, checkpoint=first[2], crash=True, plugins=historian())
    fit(8, checkpoint=second[3], plugins=historian())
    assert (runs(), caplog.messages) == ([line(*range(1, 9))], [])


@slow
def test_a_loss_that_differs_forks_and_later_resumes_compare_with_the_fork():
    def changed(iteration):
        return iteration + 10 * (iteration > 3)

    _, first = fit(6, crash=True, plugins=historian())
    _, second = fit(5, checkpoint=first[2], loss=changed, crash=True, plugins=historian())
    fit(6, checkpoint=second[4], loss=changed, plugins=historian())
    assert runs() == [line(1, 2, 3, 4, 5, 6), line(1, 2, 3, 14, 15, 16)]
    fit(7, checkpoint=first[6], plugins=historian())  # back onto the abandoned branch
    assert runs()[2] == line(*range(1, 8))


@slow
@pytest.mark.parametrize("requeue", [False, True])
def test_a_job_that_ends_short_of_the_dead_points_forks_unless_it_is_to_go_on(requeue):
    _, first = fit(4, crash=True, plugins=historian())
    hooks = Hooks(historian())
    hooks.load_state_dict(first[1])
    with hooks.loop() as loop:
        for number in loop.iterations(range(1, 5)):
            loop.log_metrics({"loss": number})
            loop.run.stop("enough", requeue=requeue)
    assert runs() == [line(1, 2, 3, 4), line(1, 2)][: 2 - requeue]


@slow
def test_a_run_whose_id_was_given_is_never_left(caplog):
    _, first = fit(4, crash=True, plugins=historian(job="mine"))
    fit(4, checkpoint=first[1], loss=lambda i: i + 10 * (i > 2), plugins=historian(job="mine"))
    assert runs() == [[*line(1, 2, 3, 4), (3, 13), (4, 14)]]
    assert caplog.text.count("double back") == 1


@slow
def test_without_the_earlier_journals_one_warning_says_so(caplog):
    _, first = fit(3, crash=True, plugins=historian())
    shutil.rmtree(".trainhooks")
    fit(3, checkpoint=first[2], plugins=historian())
    assert runs() == [[*line(1, 2, 3), (3, 3)]]
    assert caplog.text.count("earlier journals are not here") == 1


@slow
def test_a_repeated_artifact_is_sent_only_if_it_differs():
    saved = None
    for texts in ("abc", "abX"):
        hooks = Hooks(historian())
        if saved:
            hooks.load_state_dict(saved)
        with hooks.loop() as loop:
            for text in loop.iterations(texts):
                loop.log_metrics({"loss": 1})
                loop.log_text("note", text)
                saved = saved or hooks.state_dict()
    assert [text for _, text in runs()[0] if text != 1] == ["a", "b", "c", "X"]


@slow
def test_on_an_axis_of_steps_an_update_that_a_kill_cut_short_gets_its_last_batch():
    torch = pytest.importorskip("torch")
    optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=True)])
    saved = None
    for interrupt_at in (5, None):
        hooks = Hooks(historian({"axis": "step"}))
        if saved:
            hooks.load_state_dict(saved)
        with contextlib.suppress(KeyboardInterrupt), hooks.loop(optimizers=[optimizer]) as loop:
            for number in loop.iterations(range(1, 7)):
                loop.log_metrics({"loss": number})
                if number % 2 == 0:
                    optimizer.step()
                    saved = saved or hooks.state_dict()
                if number == interrupt_at:
                    raise KeyboardInterrupt
    assert runs() == [line(2, 4, 6)]
