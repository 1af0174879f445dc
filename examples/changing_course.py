"""A small language model whose data holds one bad document. docs/recipes/changing-course.md follows it."""

import argparse
import json
import os
import random
from itertools import islice
from pathlib import Path

import torch
import torch.distributed as distributed
from torch import nn

from trainhooks import Hooks, find_place
from trainhooks.plugins.spike_guard import SpikeGuard
from trainhooks.streams import mix

WORDS = {"web": ["the", "cat", "sat", "on", "a", "mat"], "code": ["x", "=", "f(x)", "+", "1"]}


def write_sources():
    for name, words in WORDS.items():
        draw = random.Random(name)
        texts = [" ".join(draw.choices(words, k=12)) for _ in range(2000)]
        if name == "web":
            texts[641] = "BUY#NOW!" * 30
        Path(f"{name}.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))


def tokenize(texts):
    return [list(text.encode()) for text in texts]


def train(arguments):
    rank, ranks, *_ = find_place()
    plugins = ["huggingface", "journal", "monitor", "post-mortem", SpikeGuard(skip=arguments.skip)]
    hooks = Hooks(plugins, options={"monitor": {"interval": 0}})
    sources = [hooks.read_dataset(f"{name}.jsonl", name=name) for name in WORDS]
    packed = mix(sources, weights=arguments.weights).pack(tokenize, length=64, eos=0)
    batches = packed.to_torch(batch_size=8)

    torch.manual_seed(0)
    model = nn.Sequential(nn.Embedding(256, 32), nn.Linear(32, 256))
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.1)
    parts = {"model": model, "optimizer": optimizer, "hooks": hooks}
    if arguments.resume:
        for name, state in torch.load(arguments.resume).items():
            parts[name].load_state_dict(state)
    forward = nn.parallel.DistributedDataParallel(model) if ranks > 1 else model

    with hooks.loop(model=model, optimizers=[optimizer]) as loop:
        for batch in loop.iterations(islice(batches, arguments.steps - loop.run.step)):
            logits = forward(batch["input_ids"][:, :-1])
            loss = nn.functional.cross_entropy(logits.transpose(1, 2), batch["labels"][:, 1:])
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            loop.log_metrics({"loss": loss})
            if rank == 0 and loop.run.step % 10 == 0:
                torch.save({name: part.state_dict() for name, part in parts.items()}, f"{loop.run.step}.pt")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, required=True)
    parser.add_argument("--resume", metavar="CHECKPOINT")
    parser.add_argument("--skip", type=int, nargs=2, action="append", default=[], metavar=("FIRST", "LAST"))
    parser.add_argument("--weights", type=float, nargs=2, default=[0.7, 0.3], metavar=("WEB", "CODE"))
    arguments = parser.parse_args()
    if find_place().rank == 0 and not Path("code.jsonl").exists():
        write_sources()
    if "RANK" in os.environ:
        distributed.init_process_group("gloo")
        distributed.barrier()
    train(arguments)
    if distributed.is_initialized():
        distributed.destroy_process_group()


if __name__ == "__main__":
    main()
