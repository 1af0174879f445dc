import importlib
import pickle
from pathlib import Path

import pytest
import torch
from lightning.pytorch import LightningModule
from lightning.pytorch.callbacks import DeviceStatsMonitor, LearningRateMonitor

from tests.support.frameworks import Job, Lightning, LightningSteps, PytorchLightning
from tests.support.outline import outline
from tests.support.plugins import Counter
from tests.support.processes import run_forked
from tests.support.tracking import recorded
from tests.support.versions import is_before
from trainhooks import ConfigError, Hooks, hookimpl
from trainhooks.adapters.lightning import HooksCallback, HooksLogger, LightningAdapter
from trainhooks.testing import Recorder

pytestmark = [
    pytest.mark.slow,
    pytest.mark.usefixtures("in_empty_folder"),
    pytest.mark.filterwarnings("ignore"),
]


def params_of(recorder):
    return [event.details["params"] for event in recorder.events if event.name == "params"]


@pytest.mark.parametrize("driver", [Lightning, PytorchLightning])
@pytest.mark.parametrize(
    "ways", ["logger", "callback", "logger callback", "logger callback attach", "callback callback"]
)
def test_each_way_alone_is_a_whole_attach_and_together_each_event_arrives_once(driver, ways, tmp_path):
    def trace(ways):
        hooks = Hooks([recorder := Recorder(live=True)])
        callbacks = [HooksCallback(hooks) for _ in range(ways.count("callback"))]
        options = {
            "callbacks": callbacks,
            "logger": "logger" in ways and HooksLogger(hooks),
            "log_every_n_steps": 1,
            **({} if is_before("lightning", "2.6") else {"enable_autolog_hparams": False}),
        }
        run = driver(hooks if "attach" in ways else None, Job(tmp_path), **options)
        run.train()
        run.test()
        return recorder.trace()

    assert trace(ways) == trace("attach")


def test_equal_lists_share_their_hooks_and_different_ones_are_refused(tmp_path):
    logger, callback = HooksLogger(["log"]), HooksCallback(["log"])
    Lightning(None, Job(tmp_path), logger=logger, callbacks=[callback]).train()
    assert (logger.hooks is callback.hooks, logger.hooks.stats()["log"].calls > 0) == (True, True)
    with pytest.raises(ConfigError, match="one Hooks or one list"):
        Lightning(None, Job(tmp_path), logger=HooksLogger(["gc"]), callbacks=[HooksCallback(["log"])]).train()


def test_the_logger_alone_resumes_the_plugins_state_from_its_own_folder(tmp_path):
    first = Lightning(
        None,
        Job(tmp_path, epochs=1),
        logger=HooksLogger([Counter()], name="small"),
        enable_checkpointing=True,
    )
    first.train()
    (checkpoint,) = tmp_path.glob("small/version_0/checkpoints/*.ckpt")
    logger = HooksLogger([counter := Counter(), recorder := Recorder()], name="small")
    second = Lightning(None, Job(tmp_path), logger=logger)
    second.train(checkpoint)
    assert (counter.count_at_start, outline(recorder)) == (3, "( [ 4 5 6 val ] completed )")
    assert (logger.version, Path(second.native.log_dir)) == (1, tmp_path / "small/version_1")


class Logs(LightningSteps, LightningModule):
    def setup(self, stage):
        self.logger.log_text("note", "from setup")

    def training_step(self, batch):
        loss = super().training_step(batch)
        self.log("own_loss", loss)
        self.log("hidden", 1.0, logger=False, prog_bar=True)
        return loss

    def validation_step(self, batch):
        super().validation_step(batch)
        self.logger.log_image("sample", torch.zeros(1, 2, 2))
        self.logger.log_metrics({"direct": 2.0}, step=99)


def test_it_takes_the_trainers_pace_and_hears_its_monitors_and_direct_calls(tmp_path):
    logger = HooksLogger([recorder := Recorder()])
    logger.log_hyperparams({"early": 1})
    options = {
        "logger": logger,
        "log_every_n_steps": 2,
        "callbacks": [LearningRateMonitor("step"), DeviceStatsMonitor()],
    }
    Lightning(None, Job(tmp_path, accumulate=2), Logs, **options).train()
    logger.log_table("after", [{"a": 1}])
    recorder.check()
    names = {name for event in recorder.events for name in event.details.get("metrics", ())}
    assert [iteration for iteration, _ in recorder.series("own_loss")] == [3, 6]
    assert (recorder.series("direct", "val"), params_of(recorder)) == ([(3, 2), (6, 2)], [{"early": 1}])
    assert (
        {name for name in names if "DeviceStats" not in name}
        == {"own_loss", "lr-SGD", "accuracy", "direct"}
        != names
    )
    artifacts = [
        (e.details["name"], e.details["stage"], e.iteration) for e in recorder.events if e.name == "artifact"
    ]
    assert artifacts == [
        ("note", "train", 0),
        ("sample", "val", 3),
        ("sample", "val", 6),
        ("after", "train", 6),
    ]
    assert len({run.job_id for run in recorder.runs}) == 1


def test_its_experiment_is_the_first_trackers_and_starts_only_when_used(tmp_path):
    class Tracker:
        reads = 0

        @hookimpl
        def on_run_start(self): ...

        @property
        def experiment(self):
            self.reads += 1
            return "client"

    logger = HooksLogger(["log", tracker := Tracker()])
    Lightning(None, Job(tmp_path), logger=logger).train()
    assert (tracker.reads, logger.experiment.upper()) == (0, "CLIENT")
    with pytest.raises(AttributeError, match="logger's own log_image"):
        HooksLogger(["log"]).experiment.add_image()


def test_a_logger_that_finds_no_trainer_names_the_callback_which_then_shows_the_way(tmp_path, monkeypatch):
    monkeypatch.setattr("trainhooks.adapters.lightning._internals.trainer_in_setup", lambda: None)
    logger = HooksLogger([recorder := Recorder()])
    with pytest.raises(ConfigError, match="HooksCallback"):
        Lightning(None, Job(tmp_path), logger=logger).train()
    Lightning(
        None, Job(tmp_path, epochs=1), Logs, logger=logger, callbacks=[HooksCallback(logger.hooks)]
    ).train()
    assert (outline(recorder), recorder.series("direct", "val")[-1]) == (
        "( [ 1 2 3 val ] completed )",
        (3, 2),
    )


def test_a_missing_private_part_is_named_with_the_version(tmp_path, monkeypatch):
    trainer = Lightning(None, Job(tmp_path)).native
    monkeypatch.delattr(type(trainer), "_run_stage")
    with pytest.raises(
        ConfigError, match=f"lightning {importlib.import_module('lightning').__version__} has no _run_stage"
    ):
        LightningAdapter(Hooks()).attach(trainer)


def test_it_pickles_for_spawned_ranks(tmp_path):
    assert list(pickle.loads(pickle.dumps(HooksLogger(["log"]))).hooks) == ["log"]
    run_forked(__file__, tmp_path)
    (journal,) = tmp_path.glob("journals/*.jsonl")
    recorder = recorded(journal)
    assert (outline(recorder), recorder.series("direct", "val")) == ("( [ 1 2 val ] completed )", [(2, 2)])


if __name__ == "__main__":
    import sys

    options = {"logger": HooksLogger(["journal"]), "strategy": "ddp_spawn", "devices": 2}
    Lightning(None, Job(Path(sys.argv[1]), epochs=1), Logs, **options).train()
