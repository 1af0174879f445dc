"""Under every framework: the files that `ema`, `nan-guard` and `post-mortem` leave."""

import contextlib
import dataclasses
import math

import pytest
import torch
import torch.distributed as dist

from tests.support import acting
from tests.support.acting import Net, loss_of
from tests.support.frameworks import DRIVERS
from tests.support.processes import call_on_ranks
from trainhooks import Hooks, OtherRankError, StateError, hookimpl
from trainhooks.plugins.nan_guard import NanGuard
from trainhooks.plugins.post_mortem import PostMortem

pytestmark = pytest.mark.filterwarnings("ignore")


class Job(acting.Job):
    """The highest loss counts as the best, so that the best model is not the last."""

    def validation_loader(self):
        return torch.utils.data.DataLoader(self.batches()[:1], batch_size=None)

    def score(self, model, batch):
        return {"score": model(**batch)["loss"].item()}

    def monai_parts(self):
        from ignite.metrics import Average

        trainer, evaluator = super().monai_parts()
        score = Average(lambda output: loss_of(output["pred"], output["label"]).item())
        return trainer, {**evaluator, "key_val_metric": {"score": score}}


def best_of_a_plain_loop(_, hooks, job):
    driver = DRIVERS["loop"](hooks, job, Net())
    scored = {}

    def score_and_save(model, batch):
        path = job.folder / f"{len(scored)}.pt"
        torch.save(model.state_dict(), path)
        scored[Job.score(job, model, batch)["score"]] = path

    job.score = score_and_save
    driver.train()
    return max(scored), torch.load(scored[max(scored)])


def best_of_ignite(_, hooks, job):
    from ignite.engine import Events
    from ignite.handlers import Checkpoint

    driver = DRIVERS["ignite"](hooks, job, Net())
    best = Checkpoint({"model": driver.model}, job.folder, score_name="score")
    driver.evaluator.add_event_handler(Events.COMPLETED, best)
    driver.train()
    return best.state_dict()["_saved"][0][0], torch.load(best.last_checkpoint)


def best_of_monai(_, hooks, job):
    from monai.handlers import CheckpointSaver

    driver = DRIVERS["monai"](hooks, job, Net())
    options = {"save_key_metric": True, "key_metric_filename": "best.pt"}
    CheckpointSaver(job.folder, {"model": driver.model}, **options).attach(driver.evaluator)
    driver.train()
    return driver.evaluator.state.best_metric, torch.load(job.folder / "best.pt")


def best_of_lightning(framework, hooks, job):
    driver = DRIVERS[framework](hooks, job, model=Net())
    best = driver.pl.callbacks.ModelCheckpoint(
        job.folder, monitor="score", mode="max", save_weights_only=True, save_on_train_epoch_end=True
    )
    driver.native.callbacks.append(best)
    type(driver.model).validation_step = lambda self, batch: self.log_dict(job.score(self.net, batch))
    driver.train()
    weights = torch.load(best.best_model_path)["state_dict"]
    return best.best_model_score.item(), {name.removeprefix("net."): one for name, one in weights.items()}


def best_of_transformers(_, hooks, job):
    from safetensors.torch import load_file

    options = {"save_strategy": "epoch", "metric_for_best_model": "loss", "greater_is_better": True}
    driver = DRIVERS["transformers"](hooks, job, Net(), **options)
    driver.train()
    state = driver.native.state
    return state.best_metric, load_file(f"{state.best_model_checkpoint}/model.safetensors")


BEST = {
    "loop": best_of_a_plain_loop,
    "ignite": best_of_ignite,
    "monai": best_of_monai,
    "lightning": best_of_lightning,
    "pytorch_lightning": best_of_lightning,
    "transformers": best_of_transformers,
}


@pytest.mark.parametrize("framework", DRIVERS)
def test_the_best_model_file_earns_the_score_that_chose_it(framework, tmp_path):
    job = Job(tmp_path)
    score, weights = BEST[framework](framework, Hooks(["ema"]), job)
    deployed = Net().eval()
    deployed.load_state_dict(weights)
    assert deployed(**job.batches()[0])["loss"].item() == pytest.approx(score)
    average = acting.by_hand(dataclasses.replace(job, epochs=1), framework)
    assert not torch.allclose(weights["layers.2.weight"], average["weights"]["layers.2.weight"])


class SpoilsAnUpdate:
    all_ranks = True

    @hookimpl
    def on_gradients(self, run, step):
        if step == 4:
            next(run.model.parameters()).grad.fill_(math.nan)


def weights_in(path):
    if path.suffix == ".safetensors":
        from safetensors.torch import load_file

        return load_file(path)
    saved = torch.load(path, weights_only=True)
    return saved.get("model") or saved.get("state_dict") or saved


@pytest.mark.parametrize("framework", DRIVERS)
@pytest.mark.parametrize(("action", "save"), [("fail", 2), ("stop", 2), ("stop", "epoch")])
def test_nan_guard_lets_no_checkpoint_follow_a_bad_update(framework, action, save, tmp_path):
    job = acting.Job(tmp_path, length=3, save=save)
    hooks = Hooks([SpoilsAnUpdate(), NanGuard(action=action)])
    driver = DRIVERS[framework](hooks, job, model=Net())
    if framework == "monai":
        from monai.handlers import CheckpointSaver

        when = {"save_interval": 1} if save == "epoch" else {"save_interval": save, "epoch_level": False}
        CheckpointSaver(tmp_path, {"model": driver.model}, n_saved=1, **when).attach(driver.native)
    # A plain loop learns of a stop from the state that it asks for.
    ends = contextlib.suppress(*[StateError] * (framework == "loop"))
    with pytest.raises(FloatingPointError) if action == "fail" else ends:
        driver.train()
    (path,) = [*tmp_path.glob("*.pt"), *tmp_path.glob("*.ckpt"), *tmp_path.glob("*/*.safetensors")]
    assert all(weight.isfinite().all() for weight in weights_in(path).values())


def save_on_rank_0_after_a_bad_batch_on_rank_1(framework, folder):
    job = acting.Job(folder, save=2, validate=None)
    net = Net()
    calls = []

    @net.layers.register_forward_hook
    def spoil_the_fourth(module, inputs, output):
        calls.append(None)
        return output * (math.nan if (dist.get_rank(), len(calls)) == (1, 4) else 1)

    driver = DRIVERS[framework](Hooks(["nan-guard"]), job, model=net)

    def save_without_agreeing(loop, name):
        state = {"model": net.state_dict(), "hooks": driver.hooks.state_dict()}
        if dist.get_rank() == 0:
            torch.save(state, folder / name)

    driver.save = save_without_agreeing  # only the plain loop has one
    with pytest.raises((FloatingPointError, OtherRankError)):
        driver.train()


@pytest.mark.slow
@pytest.mark.parametrize("framework", ["loop", "ignite"])
def test_nan_guard_does_not_wait_for_the_ranks_to_agree_before_it_prevents_a_save(framework, tmp_path):
    call_on_ranks(save_on_rank_0_after_a_bad_batch_on_rank_1, framework, tmp_path)
    (path,) = tmp_path.glob("*.pt")
    assert all(weight.isfinite().all() for weight in weights_in(path).values())


@pytest.mark.parametrize("framework", DRIVERS)
def test_post_mortem_saves_a_spike_and_a_crash(framework, tmp_path):
    job = acting.Job(tmp_path, length=40, accumulate=2, spike_in=37, validate="epoch")
    net = Net()
    calls = []

    @net.register_forward_pre_hook
    def crash_in_the_second_epoch(module, inputs):
        calls.extend([None] * module.training)
        if len(calls) == 42:
            raise LookupError

    with pytest.raises(LookupError):
        DRIVERS[framework](Hooks([PostMortem(tmp_path / "cases")], log_every=9), job, model=net).train()
    spike, crash = (torch.load(path) for path in sorted(tmp_path.glob("cases/*/rank-0.pt")))
    assert (spike["step"], crash["step"], len(crash["losses"])) == (19, 21, 1)
    torch.testing.assert_close(
        [spike["batches"], crash["batches"]], [job.batches()[36:38], job.batches()[:2]]
    )
    assert spike["losses"][0] > 100 * spike["losses"][1]
    assert [name.removeprefix("net.") for name in spike["gradient_norms"]] == [*dict(net.named_parameters())]
