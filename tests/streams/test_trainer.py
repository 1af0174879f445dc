"""Streams as the Trainer's and TRL's `train_dataset`."""

import pytest
import torch
from transformers import AutoTokenizer, GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments

from tests.streams.documents import EOS, Memory, flat, in_pieces, texts, tokenize
from tests.support.gpt2 import gpt2_folder
from tests.support.processes import run_forked
from trainhooks import Hooks, hookimpl
from trainhooks.adapters.transformers import TransformersAdapter
from trainhooks.streams import mix
from trainhooks.testing import Recorder

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]


def endless(read):
    streams = [read(texts([5, 0, 9, 30] * 2, 2, first), shuffle=True) for first in (1, 100)]
    return mix(streams).pack(tokenize, length=8, eos=EOS)


def finite(read):
    return read(texts([5, 0, 9, 30] * 2, 2), shuffle=True).pack(tokenize, length=8, eos=EOS)


def sized(read):
    rows = [{"input_ids": [at] * 8, "labels": [at] * 8} for at in range(14)]
    return read(in_pieces(rows, 3), shuffle=True)


class Seen(list):
    @hookimpl
    def on_batch(self, batch, stage):
        if stage == "train":
            self.append(batch["input_ids"].tolist())


def train(folder, build, kind=Trainer, settings=TrainingArguments, resume=None, batch_size=2, **given):
    hooks = Hooks([Memory(), seen := Seen(), recorder := Recorder()])
    torch.manual_seed(0)
    model = GPT2LMHeadModel(GPT2Config(vocab_size=200, n_positions=8, n_embd=4, n_layer=1, n_head=1))
    arguments = settings(
        folder,
        max_steps=7,
        gradient_accumulation_steps=2,
        save_steps=1,
        eval_strategy="steps",
        eval_steps=7,
        use_cpu=True,
        bf16=False,
        disable_tqdm=True,
    )
    batches = build(hooks.read_dataset).to_torch(batch_size=batch_size)
    validation = hooks.read_dataset(texts([20], 1), name="val").pack(tokenize, length=8, eos=EOS)
    trainer = kind(
        model=model,
        args=arguments,
        train_dataset=batches,
        eval_dataset=validation.to_torch(batch_size=1),
        **given,
    )
    TransformersAdapter(hooks).attach(trainer)
    trainer.train(resume_from_checkpoint=resume and str(resume))
    assert recorder.series("loss", stage="val")
    return list(seen), [weights.tolist() for weights in model.parameters()]


def assert_resumes(folder, build, steps, **given):
    seen, weights = train(folder, build, **given)
    for step in steps:
        checkpoint = folder / f"checkpoint-{step}"
        done = torch.load(checkpoint / "trainhooks.pt")["progress"]["iteration"]
        assert train(folder / "rest", build, resume=checkpoint, **given) == (seen[done:], weights), step


@pytest.mark.parametrize("build", [endless, finite, sized])
def test_the_trainer_resumes_to_the_same_weights_with_dropout(tmp_path, build):
    assert_resumes(tmp_path, build, [1, 3, 4, 5])


@pytest.mark.parametrize(("step", "done", "batch_size"), [(5, 9, 1), (6, 11, 3), (5, 9, 3)])
def test_the_trainer_loses_no_row_to_another_batch_size(tmp_path, step, done, batch_size):
    left = flat(train(tmp_path, sized)[0][done:])
    resume = tmp_path / f"checkpoint-{step}"
    rest = flat(train(tmp_path / "rest", sized, resume=resume, batch_size=batch_size)[0])
    assert len(rest) >= 4
    assert rest[: len(left)] == left[: len(rest)]


def test_trls_sft_trainer_resumes_to_the_same_weights(tmp_path):
    from trl import SFTConfig, SFTTrainer

    tokenizer = AutoTokenizer.from_pretrained(gpt2_folder())
    assert_resumes(tmp_path, endless, [3], kind=SFTTrainer, settings=SFTConfig, processing_class=tokenizer)


def test_trl_may_be_imported_before_the_adapter():
    code = "from trl import SFTTrainer as T; old = T.__init__; import trainhooks.adapters.transformers\n"
    run_forked("-c", code + "assert T.__init__.__wrapped__ is old")
