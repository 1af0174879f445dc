import logging

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.plugins import Act
from trainhooks import Hooks, hookimpl
from trainhooks._loading.registry import register
from trainhooks._runtime.dispatch import Dispatcher
from trainhooks.testing import Recorder

ARGUMENTS = {"run": "the run", "iteration": 7, "epoch": 2}
IMPLEMENTATIONS = st.tuples(
    st.lists(st.sampled_from(list(ARGUMENTS)), unique=True),
    st.sampled_from(["", "", "tryfirst=True,", "trylast=True,"]),
    st.sampled_from([False, False, False, True]),
)


def make_plugin(number, arguments, order, wrapper, calls):
    names = "".join(f"{name}, " for name in arguments)
    body = f"calls.append(({number}, {names}))"
    body += (
        f"; results = yield; calls.append(({number}, results)); return results"
        if wrapper
        else f"; return {number}"
    )
    namespace = {"hookimpl": hookimpl, "calls": calls}
    exec(
        f"class P:\n @hookimpl({order} wrapper={wrapper})\n def on_iteration_end(self, {names}): {body}",
        namespace,
    )
    return namespace["P"]()


@settings(max_examples=60)
@given(st.lists(IMPLEMENTATIONS, max_size=6))
def test_the_fast_path_and_pluggy_call_the_same_things_in_the_same_order(implementations):
    calls = []
    manager = register({str(n): make_plugin(n, *spec, calls) for n, spec in enumerate(implementations)})
    manager.hook.on_iteration_end(**ARGUMENTS)
    by_pluggy, calls[:] = list(calls), []
    channel = Dispatcher(manager, strict=True).channels["on_iteration_end"]
    for _ in range(300):  # enough to leave the timed path
        channel.send(*ARGUMENTS.values())
    assert calls == by_pluggy * 300


def test_plugins_are_called_in_list_order():
    calls = []
    orders = ["trylast=True,", "", "", "tryfirst=True,"]
    with Hooks([make_plugin(n, [], order, False, calls) for n, order in enumerate(orders)]).loop() as loop:
        list(loop.iterations([0]))
    assert calls == [(3,), (1,), (2,), (0,)]


class Broken:
    @hookimpl
    def on_iteration_end(self, iteration):
        raise ValueError(f"broken at {iteration}")


def test_errors_are_contained_logged_without_flooding_and_summed_up(caplog):
    recorder = Recorder()
    hooks = Hooks([Broken(), recorder])
    with hooks.loop() as loop:
        list(loop.iterations(range(1000)))
    assert recorder.trace()[-3:] == [
        "e1 i1000 iteration_end",
        "e1 i1000 epoch_end",
        "e1 i1000 run_end completed",
    ]
    assert len(caplog.records) == 5  # the 1st, 10th, 100th and 1000th, and the summary
    assert "Traceback" in caplog.messages[0]
    assert caplog.messages[-1].startswith("plugin summary plugin=Broken calls=1000 failures=1000")
    stats = hooks.stats()
    assert stats["Broken"].last_error == "on_iteration_end: ValueError: broken at 1000"
    assert (stats["Recorder"].calls, stats["Recorder"].failures) == (1004, 0)


@pytest.mark.parametrize("body", ["1 / 0; yield", "yield; 1 / 0", "return; yield", "yield; yield"])
def test_a_broken_wrapper_is_contained_too(body):
    namespace, recorder = {"hookimpl": hookimpl}, Recorder()
    exec(f"class W:\n @hookimpl(wrapper=True)\n def on_iteration_end(self): {body}", namespace)
    hooks = Hooks([recorder, namespace["W"]()])
    with hooks.loop() as loop:
        list(loop.iterations([0]))
    assert "e1 i1 iteration_end" in recorder.trace()
    assert hooks.stats()["W"].failures == 1


@pytest.mark.parametrize(("critical", "strict"), [(True, False), (False, True)])
def test_a_critical_error_is_raised_after_the_other_plugins_had_the_event(critical, strict):
    recorder, broken = Recorder(), Broken()
    broken.critical = critical
    with (
        pytest.raises(ValueError, match="broken at 1"),
        Hooks([broken, recorder], strict=strict).loop() as loop,
    ):
        list(loop.iterations([0, 1]))
    assert recorder.trace()[-2:] == ["e1 i1 iteration_end", "e1 i1 run_end failed ValueError: broken at 1"]


@pytest.mark.parametrize("error", [OSError(), KeyboardInterrupt()])
def test_every_plugin_hears_the_end_before_an_error_in_it_is_raised(error):
    recorder = Recorder()
    with pytest.raises(type(error)), Hooks([Act("run_end", 0, error=error, critical=True), recorder]).loop():
        pass
    assert recorder.trace()[-1] == "e0 i0 run_end completed"


def test_ctrl_c_inside_a_plugin_is_not_contained():
    recorder = Recorder()
    hooks = Hooks([recorder, Act("iteration_end", 1, error=KeyboardInterrupt())])
    with pytest.raises(KeyboardInterrupt), hooks.loop() as loop:
        list(loop.iterations([0, 1]))
    assert recorder.trace()[-1] == "e1 i1 run_end interrupted KeyboardInterrupt"


def test_only_all_ranks_plugins_hear_other_ranks(monkeypatch):
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "2")
    first_only, everywhere = Recorder(), Recorder(all_ranks=True)
    with Hooks([first_only, everywhere]).loop():
        pass
    assert (first_only.events, everywhere.runs[0].rank, everywhere.runs[0].world_size) == ([], 1, 2)


def test_the_summary_shows_where_the_time_went(monkeypatch, caplog):
    clock = [0.0]
    for module in ("_runtime.dispatch", "_runtime.fast_path"):
        monkeypatch.setattr(f"trainhooks.{module}.perf_counter", lambda: clock[0])

    class Sometimes:
        @hookimpl
        def on_iteration_end(self, iteration):
            clock[0] += 0.001 if iteration % 10 == 0 else 0

    caplog.set_level(logging.INFO, "trainhooks")
    for step_seconds, tolerance in ((0.01, 1e-6), (0.0, 0.05)):
        hooks = Hooks([Sometimes(), Recorder()])
        with hooks.loop() as loop:
            for _ in loop.iterations(range(20_000)):
                clock[0] += step_seconds
        assert hooks.stats()["Sometimes"].seconds == pytest.approx(2, rel=tolerance)
        assert (hooks.stats()["Sometimes"].calls, hooks.stats()["Recorder"].seconds) == (20_000, 0)
    assert "plugin summary plugin=Sometimes calls=20000 failures=0 seconds=2" in caplog.text
