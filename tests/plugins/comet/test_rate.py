from bisect import bisect_left

import pytest

from trainhooks.plugins.comet import _rate
from trainhooks.plugins.comet._wire import Point

LIMIT = 1_200


def thin(steps_a_second, seconds, names=lambda step: "ab"):
    thinner, sent = _rate.Thinner(LIMIT), []
    for step in range(1, int(steps_a_second * seconds) + 1):
        now = step / steps_a_second
        for name in names(step):
            points = thinner.admit([Point(name, 0.0, step, 1, 0)], now, is_batch=name != "s")
            sent += [(now, point) for point in points]
    sent += [(seconds, point) for point in thinner.rest()]
    assert thinner.dropped == thinner.offered - len(sent)
    return sent


@pytest.mark.parametrize(("steps_a_second", "seconds"), [(8, 600), (1000, 0.5)])
def test_nothing_is_thinned_while_a_minute_stays_under_the_limit(steps_a_second, seconds):
    assert len(thin(steps_a_second, seconds)) == 2 * steps_a_second * seconds


@pytest.mark.parametrize("steps_a_second", [11, 30, 100])
def test_no_minute_exceeds_the_limit_and_the_curve_has_no_long_gap(steps_a_second):
    sent = thin(steps_a_second, 240)
    times = [now for now, _ in sent]
    assert max(bisect_left(times, now + 60) - index for index, now in enumerate(times)) <= LIMIT
    assert len(sent) > 0.75 * LIMIT * 4
    assert max(map(float.__sub__, map(float, times[1:]), times)) < 5
    steps = [point.step for _, point in sent if point.name == "b"]
    assert steps == sorted(set(steps))
    assert steps[-1] == steps_a_second * 240


def test_summaries_and_rare_batch_metrics_survive():
    sent = thin(100, 120, lambda step: "a" if step % 700 else "rsa")
    for name in "rs":
        assert [point.step for _, point in sent if point.name == name] == list(range(700, 12_000, 700))


def test_a_backlog_is_paced(monkeypatch):
    class Clock:
        now = 0.0

        def monotonic(self):
            return self.now

        def sleep(self, seconds):
            self.now += seconds

    monkeypatch.setattr(_rate, "time", clock := Clock())
    pacer, log = _rate.Pacer(), []
    for count in (1000, 200, 1000):
        with pacer.room_for(count, LIMIT):
            log.append((clock.now, count))
    assert log == [(0, 1000), (0, 200), (60, 1000)]
