"""Pre-trains a small GPT-2 on prose and code, mixed 70:30. Stop it at any time, and run it again to go on.

python pretrain.py FOLDER [--steps 100]
torchrun --nproc-per-node 2 pretrain.py FOLDER

Every step holds the same 8 rows on 1, 2, 4 or 8 ranks. The data is Python's own manual and source code.
"""

import argparse
import json
import logging
import os
import sysconfig
import tempfile
from itertools import islice
from pathlib import Path
from pydoc_data.topics import topics

import torch
import torch.distributed as distributed
from transformers import AutoTokenizer, GPT2Config, GPT2LMHeadModel

from trainhooks import Hooks, find_place
from trainhooks.streams import mix

STEP_ROWS = 8


def write_sources(folder):
    modules = sorted(Path(sysconfig.get_path("stdlib")).glob("[a-d]*.py"))
    sources = {"prose": list(topics.values()), "code": [path.read_text("utf-8") for path in modules]}
    for name, texts in sources.items():
        for shard in range(8):
            lines = (json.dumps({"text": text}) + "\n" for text in texts[shard::8])
            Path(folder, f"{name}-{shard}.jsonl").write_text("".join(lines))


def pretrain(hooks, data, folder, tokenizer, steps, length=64, width=64, save_every=10):
    rank, ranks, *_ = find_place()
    prose = hooks.read_dataset(f"{data}/prose-*.jsonl", shuffle=True, name="prose")
    code = hooks.read_dataset(f"{data}/code-*.jsonl", shuffle=True, name="code")
    packed = mix([prose, code], weights=[0.7, 0.3]).pack(tokenizer, length=length)
    batches = packed.to_torch(batch_size=STEP_ROWS // ranks, virtual_ranks=8)

    torch.manual_seed(0)
    # Without a cache, the model keeps the documents of a row apart by their position_ids.
    config = GPT2Config(n_positions=length, n_embd=width, n_layer=2, n_head=2, use_cache=False)
    model = GPT2LMHeadModel(config)
    torch.manual_seed(rank)  # so that the ranks' dropout differs
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    parts = {"model": model, "optimizer": optimizer, "hooks": hooks}
    checkpoint = folder / "checkpoint.pt"
    if checkpoint.exists():
        for name, state in torch.load(checkpoint).items():
            parts[name].load_state_dict(state)
    forward = torch.nn.parallel.DistributedDataParallel(model) if ranks > 1 else model

    with hooks.loop(model=model, optimizers=[optimizer]) as loop:
        for batch in loop.iterations(islice(batches, max(steps - loop.run.iteration, 0))):
            loss = forward(**batch).loss
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            loop.log_metrics({"loss": loss})
            if loop.run.step % save_every == 0 or loop.run.step == steps:
                loop.should_stop(sync=True)  # hands rank 0 the other ranks' generators and bookmarks
                if rank == 0:
                    torch.save(
                        {name: part.state_dict() for name, part in parts.items()}, folder / "saving.pt"
                    )
                    (folder / "saving.pt").replace(checkpoint)
                    loop.log_checkpoint(checkpoint)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--tokenizer", default="openai-community/gpt2")
    arguments = parser.parse_args()
    logging.basicConfig(format="%(message)s")
    logging.getLogger("trainhooks.plugins.log").setLevel(logging.INFO)
    if "RANK" in os.environ:
        distributed.init_process_group("gloo")
    arguments.folder.mkdir(parents=True, exist_ok=True)
    tokenizer = AutoTokenizer.from_pretrained(arguments.tokenizer)
    with tempfile.TemporaryDirectory() as data:
        write_sources(data)
        pretrain(
            Hooks(["huggingface", "log", "nan-guard"]), data, arguments.folder, tokenizer, arguments.steps
        )
    if distributed.is_initialized():
        distributed.destroy_process_group()


if __name__ == "__main__":
    main()
