import collections
import dataclasses
import logging
import math
import weakref
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed as dist

from tests.support.processes import call_on_ranks
from trainhooks import Hooks
from trainhooks.plugins.post_mortem import PostMortem
from trainhooks.testing import check_plugin

pytestmark = pytest.mark.usefixtures("in_empty_folder")


def train(batches, *plugins, accumulate=1, **options):
    """A batch's `loss` is added to its loss, and its `slope` is its gradient."""
    model = torch.nn.Linear(1, 1, bias=False)
    model.weight.data.zero_()
    optimizer = torch.optim.SGD(model.parameters(), lr=0)
    hooks = Hooks(["post-mortem", *plugins], strict=True, **options)
    with hooks.loop(model=model, optimizers=[optimizer]) as loop:
        for batch in loop.iterations(batches):
            if "error" in batch:
                raise batch.pop("error")("planted")
            loss = model.weight.sum() * batch.get("slope", 1.0) + batch.get("loss", 1.0)
            loss.backward()
            if (loop.run.iteration + 1) % accumulate == 0:
                optimizer.step()
                optimizer.zero_grad()
            loop.log_metrics({"loss": loss})


def saved():
    files = [torch.load(path, weights_only=True) for path in Path("post-mortem").glob("*/*.pt")]
    return sorted(files, key=lambda file: (file["step"], file["rank"]))


def test_the_contract():
    check_plugin(PostMortem)


@pytest.mark.parametrize("log_every", [1, 7])
@pytest.mark.parametrize(("bad", "loss", "norm"), [({"loss": 9.0}, 9, 2), ({"slope": 9.0}, 1, 10)])
def test_a_spike_saves_all_of_its_steps_batches(bad, loss, norm, log_every, caplog):
    train([{}] * 40 + [bad] + [{}] * 5, accumulate=2, log_every=log_every)
    (file,) = saved()
    assert (file["step"], file["batches"], file["losses"]) == (21, [bad, {}], [loss, 1])
    assert file["gradient_norms"] == {"weight": norm}
    (folder,) = Path("post-mortem").absolute().iterdir()
    (message,) = caplog.messages
    assert message.startswith(f"post-mortem of a spike step=21 worst_rank=0 folder={folder} loss=")


@pytest.mark.parametrize("level", [1, -1])
def test_nothing_is_written_or_kept_while_all_is_well(level):
    alive = weakref.WeakSet()

    def batches():
        for number in range(100):
            assert len(alive) <= 2
            loss = torch.tensor(level + math.sin(number) / 10)
            alive.add(loss)
            yield {"loss": loss}

    train(batches())
    assert not Path("post-mortem").exists()


def test_a_nan_is_saved_once_whether_training_goes_on_or_a_guard_ends_it():
    batches = [{}, {"loss": math.nan}, {"loss": math.nan}]
    train(batches)
    with pytest.raises(FloatingPointError):
        train(batches, "nan-guard")
    assert [(file["step"], str(file["losses"])) for file in saved()] == [(2, "[nan]")] * 2


def test_only_the_first_and_the_latest_cases_are_kept():
    train([{"slope": math.inf}, {}] * 20, "spike-guard")
    assert [file["step"] for file in saved()] == [1, 3, 5, 7, 9, 31, 33, 35, 37, 39]
    assert len(list(Path("post-mortem").iterdir())) == 10


@dataclasses.dataclass
class Rows:
    ids: object


def test_a_crash_saves_the_batch_in_hand_as_plain_data():
    pair = collections.namedtuple("Pair", "text rows")("words", Rows(np.arange(2)))
    with pytest.raises(LookupError):
        train([{}, {"error": LookupError, "pair": pair, "view": torch.arange(10**6)[:2]}])
    (file,) = saved()
    (batch,) = file["batches"]
    assert (file["reason"], file["losses"], batch["pair"]) == ("a crash", [], ["words", {"ids": [0, 1]}])
    assert batch["view"].untyped_storage().nbytes() == 16


def test_running_out_of_cuda_memory_saves_torchs_snapshot_too(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.cuda.memory, "_snapshot", lambda *_, **__: {"segments": []})
    with pytest.raises(torch.cuda.OutOfMemoryError):
        train([{"error": torch.cuda.OutOfMemoryError}])
    assert sorted(path.name for path in Path().glob("*/*/*")) == ["rank-0.cuda-memory.pickle", "rank-0.pt"]


def train_with_a_bad_loss_on_rank_1():
    messages = []
    handler = logging.Handler()
    handler.emit = lambda record: messages.append(record.getMessage())
    logging.getLogger("trainhooks").addHandler(handler)
    batches = [{"number": number} for number in range(1, 30)]
    batches[19]["loss"] = 9.0 if dist.get_rank() else 1.0
    train(batches)
    return messages


@pytest.mark.slow
def test_a_spike_that_one_rank_alone_sees_is_saved_by_all():
    (message,), others = call_on_ranks(train_with_a_bad_loss_on_rank_1)
    assert ("step=20 worst_rank=1" in message, others) == (True, [])
    assert [(file["rank"], file["batches"][0]["number"], file["losses"]) for file in saved()] == [
        (0, 20, [1]),
        (1, 20, [9]),
    ]
