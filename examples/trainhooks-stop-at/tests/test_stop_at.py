from trainhooks_stop_at import StopAt

from trainhooks import Hooks
from trainhooks.testing import Recorder, check_plugin


def test_it_keeps_the_contract():
    check_plugin(StopAt)


def test_it_stops_at_the_target():
    recorder = Recorder()
    with Hooks([StopAt(target=0.3), recorder]).loop() as loop:
        for epoch in loop.epochs(10):
            loop.log_metrics({"accuracy": epoch / 10}, stage="val")
    assert recorder.trace()[-1] == "e3 i0 run_end stopped"
