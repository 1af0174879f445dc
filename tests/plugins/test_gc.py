"""Also run on newer Pythons, without torch."""

import gc
import logging
import os
import re
import tracemalloc
import weakref

import pytest

from tests.support.processes import run_python
from trainhooks import ConfigError, Hooks
from trainhooks.plugins.gc import GarbageCollector


class Cycle:
    def __init__(self, payload=None):
        self.me, self.payload = self, payload


@pytest.fixture
def only_our_collections():
    gc.disable()
    yield
    gc.enable()


@pytest.fixture
def collections(monkeypatch):
    """The iterations at which `collect()` ran in a run of 2 epochs with 3 batches, without the cost."""

    def collections(*args, **kwargs):
        plugin, found = GarbageCollector(*args, freeze=False, **kwargs), []
        hooks = Hooks([plugin], params={"lr": 1}, strict=True)
        loop = hooks.loop()
        monkeypatch.setattr(plugin, "collect", lambda: found.append(loop.run.iteration))
        with loop:
            for _ in loop.epochs(2):
                list(loop.iterations(range(3)))
                loop.log_metrics({"accuracy": 1}, "val")
            loop.log_checkpoint(__file__)
        return found

    return collections


@pytest.mark.parametrize(
    ("trigger", "every", "expected"),
    [
        ("epoch", 1, [3, 6]),
        ("EPOCH", 2, [6]),
        ("Iteration", 2, [2, 4, 6]),
        ("on_iteration_end", 5, [5]),
        ("epoch_start", 1, [0, 3]),
        ("run_start", 1, [0]),
        ("params", 1, [0]),
        ("metrics", 2, [6]),
        ("checkpoint", 1, [6]),
        ("run_end", 1, [6]),
    ],
)
def test_triggers(trigger, every, expected, collections):
    assert collections(trigger, every) == expected


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"trigger": "step"}, "must be one of epoch, iteration, run_start"),
        ({"every": 0}, "'every' must be"),
        ({"log_level": "loud"}, r"debug \(10\)"),
    ],
)
def test_wrong_options_list_the_choices(options, message):
    with pytest.raises(ConfigError, match=message):
        GarbageCollector(**options)


@pytest.mark.slow
def test_cycles_holding_tensors_are_freed_whether_made_before_or_after_the_freeze(only_our_collections):
    try:
        from torch import ones as make_tensor
    except ImportError:
        make_tensor = Cycle
    swept, at_the_end = Cycle(make_tensor(8)), Cycle(make_tensor(8))
    watched = [weakref.ref(swept.payload), weakref.ref(at_the_end.payload)]
    alive = []
    with Hooks([GarbageCollector("iteration", sweep_every=3)]).loop() as loop:
        del swept
        for _ in loop.iterations(range(4)):
            alive.append([reference() is not None for reference in watched])
            watched.append(weakref.ref(Cycle(make_tensor(8)).payload))
        del at_the_end
    assert alive == [
        [True, True],
        [True, True, False],
        [True, True, False, False],
        [False, True, False, False, False],
    ]
    assert not any(reference() for reference in watched)


@pytest.mark.slow
def test_memory_stays_flat_over_a_long_run(only_our_collections):
    tracemalloc.start()
    try:
        with Hooks([GarbageCollector("iteration", sweep_every=500, log_level="debug")]).loop() as loop:
            for _ in loop.iterations(range(1200)):
                batch = Cycle(bytearray(100_000))  # alive at each collection, and so frozen by each sweep
        assert tracemalloc.get_traced_memory()[1] < 30 * len(batch.payload)
    finally:
        tracemalloc.stop()


@pytest.mark.slow
def test_the_interpreter_is_put_back_after_a_failure_too():
    gc.collect()
    before, frozen = (gc.get_threshold(), gc.isenabled()), gc.get_freeze_count()
    collectors = [GarbageCollector(automatic=False), GarbageCollector("iteration", automatic=False)]
    with pytest.raises(ValueError), Hooks(collectors).loop():
        assert gc.get_threshold()[0] == 100_000
        assert gc.get_freeze_count() > frozen + 5000
        raise ValueError
    assert (gc.get_threshold(), gc.isenabled()) == before
    assert gc.get_freeze_count() <= frozen + 100  # Python 3.12 freezes immortal objects by itself


def test_the_users_own_freeze_is_left_alone(only_our_collections):
    theirs = Cycle()
    watched = weakref.ref(theirs)
    gc.freeze()
    try:
        del theirs
        with Hooks([GarbageCollector(sweep_every=1)]).loop() as loop:
            list(loop.iterations([0]))
        assert watched() is not None
    finally:
        gc.unfreeze()


def test_without_freezing_every_collection_is_a_full_one(only_our_collections):
    old = Cycle()
    watched = weakref.ref(old)
    with Hooks([GarbageCollector(freeze=False)]).loop() as loop:
        del old
        list(loop.iterations([0]))
        assert watched() is None


@pytest.mark.slow
def test_held_back_collection_has_a_safety_net_and_forked_workers_keep_theirs():
    threshold = gc.get_threshold()
    with Hooks([GarbageCollector(automatic=False)]).loop():
        watched = weakref.ref(Cycle())
        for _ in range(20_000):
            Cycle()
        assert watched() is not None
        for _ in range(200_000):
            Cycle()
        assert watched() is None
        if not (worker := os.fork()):
            os._exit(0 if gc.get_threshold() == threshold and gc.isenabled() else 1)
        assert os.waitpid(worker, 0)[1] == 0


@pytest.mark.skipif(not os.path.exists("/proc/self/statm"), reason="reads Linux's memory counters")
@pytest.mark.slow
def test_the_log_line_has_counts_objects_the_pause_and_the_memory_returned(caplog, only_our_collections):
    caplog.set_level(logging.WARNING, "trainhooks")
    plugin = GarbageCollector(log_level=logging.WARNING, malloc_trim=True, empty_cuda_cache=True)
    with Hooks([plugin], strict=True).loop():
        # Small blocks with live ones between them: only a trim hands these back.
        blocks = [b"x" * 50_000 for _ in range(1000)]
        Cycle([block for index, block in enumerate(blocks) if index % 50])
        blocks = blocks[::50]
        assert plugin.collect() >= 2
    line = r"garbage collected counts_before=\d+/\d+/\d+ counts_after=\S+ unreachable=[1-9]\d* pause_ms=\S+ "
    found = re.match(line + r"returned_mb=(\S+) cuda_returned_mb=0", caplog.messages[0])
    assert float(found[1]) > 30


def test_collect_can_be_hung_on_a_filtered_ignite_event(only_our_collections):
    engine = pytest.importorskip("ignite.engine")
    watched, alive = [], []
    trainer = engine.Engine(lambda *_: watched.append(weakref.ref(Cycle())))
    trainer.add_event_handler(engine.Events.ITERATION_COMPLETED(once=2), GarbageCollector().collect)
    trainer.add_event_handler(
        engine.Events.ITERATION_COMPLETED, lambda: alive.append(sum(bool(r()) for r in watched))
    )
    trainer.run(range(3))
    assert alive == [1, 0, 1]


@pytest.mark.parametrize(("trigger", "alive"), [("iteration", [0, 0, 0]), ("epoch", [0, 1, 0])])
def test_it_collects_on_an_evaluator_alone(trigger, alive):
    class Cycle:
        def __init__(self):
            self.itself = self

    garbage, found = weakref.WeakSet(), []
    gc.disable()
    try:
        with Hooks([GarbageCollector(trigger)]).loop("validate") as loop, loop.evaluation() as evaluation:
            for _ in evaluation.batches(range(2)):
                found.append(len(garbage))
                garbage.add(Cycle())
        assert [*found, len(garbage)] == alive
    finally:
        gc.enable()


@pytest.mark.slow
def test_the_first_collection_is_not_followed_by_the_imports_for_its_log_line():
    script = """
import gc, logging, trainhooks
logging.basicConfig(level=logging.INFO)
with trainhooks.Hooks(["gc"], options={"gc": {"trigger": "iteration"}}).loop() as loop:
    print([gc.get_count()[1:] for _ in loop.iterations(range(2))][-1])
"""
    assert run_python("-c", script).stdout == "(0, 0)\n"
