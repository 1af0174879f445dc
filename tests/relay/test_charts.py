import pytest
from hypothesis import given
from hypothesis import strategies as st

from trainhooks import Charts, ConfigError, Hooks


class Board(Charts):
    def __init__(self, **options):
        super().__init__(**options)
        self.points = []

    def add_metrics(self, metrics, at, scope):
        self.points += [(name, at.step, value) for name, value in metrics.items()]


def accumulate(board, batches, *, by, step_the_rest=False, epochs=1, each=lambda: None, **options):
    torch = pytest.importorskip("torch")
    optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=True)])
    with Hooks([board], strict=True, **options).loop(optimizers=[optimizer]) as loop:
        for _ in loop.epochs(epochs):
            for index in loop.iterations(range(1, batches + 1)):
                each()
                loop.log_metrics({"loss": loop.run.iteration + 1})
                if index % by == 0:
                    optimizer.step()
            if step_the_rest:
                optimizer.step()
            loop.log_metrics({"score": 0}, stage="val")
    return [(step, value) for name, step, value in board.points if name == "train/loss"]


def test_by_default_every_batch_has_its_point():
    assert accumulate(Board(), 4, by=2) == [(1, 1), (2, 2), (3, 3), (4, 4)]


def test_a_step_shows_its_last_batch_and_a_validation_the_updates_so_far():
    assert accumulate(board := Board(axis="step"), 6, by=3) == [(1, 3), (2, 6)]
    assert board.points[-1] == ("val/score", 2, 0)


def test_batches_after_the_last_whole_accumulation_go_to_the_next_update():
    assert accumulate(Board(axis="step"), 5, by=3) == [(1, 3), (2, 5)]
    stepped = accumulate(Board(axis="step"), 5, by=3, step_the_rest=True, epochs=2)
    assert stepped == [(1, 3), (2, 5), (3, 8), (4, 10)]


def test_a_batch_that_is_logged_in_mid_accumulation_goes_to_its_update():
    assert accumulate(Board(axis="step"), 12, by=3, log_every=4) == [(2, 4), (3, 8), (4, 12)]


def test_held_values_do_not_count_as_delivered():
    board, flushes = Board(axis="step"), []
    accumulate(board, 4, by=2, each=lambda: flushes.append(board.flush()))
    assert flushes == [True, False, True, False]


def charted(*events, **options):
    with Hooks([board := Board(**options)]).loop() as loop:
        for stage, metrics in events * 2:
            loop.log_metrics(metrics, stage=stage)
    return sorted({(name, value) for name, _, value in board.points})


def test_bare_names_stay_and_the_later_stage_of_a_clash_gets_its_prefix(caplog):
    points = charted(("train", {"loss": 1, "train/acc": 2}), ("val", {"loss": 3}), stage_prefix=False)
    assert points == [("loss", 1), ("train/acc", 2), ("val/loss", 3)]
    assert caplog.text.count("is charted as 'val/loss'") == 1


def test_a_name_gets_no_second_prefix_and_wins_a_clash():
    points = charted(("val", {"loss": 1, "val/loss": 2, "val/acc": 3, "train/x": 4, "value/y": 5}))
    assert points == [
        ("val/acc", 3),
        ("val/loss", 2),
        ("val/loss_", 1),
        ("val/train/x", 4),
        ("val/value/y", 5),
    ]


def test_a_chart_that_has_points_keeps_its_series():
    assert charted(("val", {"loss": 1}), ("val", {"val/loss": 2})) == [("val/loss", 1), ("val/val/loss", 2)]


@pytest.mark.parametrize("options", [{"axis": "epoch"}, {"stage_prefix": "no"}])
def test_mistakes_are_refused(options):
    with pytest.raises(ConfigError, match=next(iter(options))):
        Charts(**options)


@given(st.lists(st.tuples(st.sampled_from("abc"), st.booleans()), max_size=19), st.sets(st.integers(0, 30)))
def test_an_outbox_loses_only_what_is_refused_whenever_it_fails(items, failing_calls):
    charts, arrived, calls = Charts(), [], iter(range(1000))

    def send(batch):
        assert len(batch) <= 5
        if next(calls) in failing_calls:
            raise ConnectionError
        return "bad" if any(items[index][1] for index in batch) else arrived.extend(batch)

    outbox = charts.outbox(send, 5)
    for index, (name, _) in enumerate(items):
        outbox.add(name, index)
    for _ in range(len(failing_calls) + 1):
        try:
            charts.flush()
        except ConnectionError:
            continue
    assert sorted(arrived) == [index for index, (_, is_bad) in enumerate(items) if not is_bad]


def test_a_name_that_is_always_refused_costs_one_warning_and_few_requests(caplog):
    charts, requests = Charts(), []
    outbox = charts.outbox(lambda batch: requests.append(batch) or ("no" if "bad" in batch else None), 1000)
    for _ in range(10):
        requests.clear()
        for name in ["good", "bad"] * 100:
            outbox.add(name, name)
        charts.flush()
    assert requests == [["good"] * 100, ["bad"] * 100]
    assert caplog.text.count("'bad' was refused (no)") == 1
