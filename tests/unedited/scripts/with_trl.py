import torch
from common import finish, options, own_hooks
from datasets import Dataset
from transformers import AutoTokenizer, GPT2Config, GPT2LMHeadModel
from trl import SFTConfig, SFTTrainer

from tests.support.gpt2 import gpt2_folder

torch.manual_seed(0)
model = GPT2LMHeadModel(GPT2Config(n_embd=4, n_layer=1, n_head=1, n_positions=16))
trainer = SFTTrainer(
    model,
    SFTConfig("own", use_cpu=True, bf16=False, max_steps=3, logging_steps=1, per_device_train_batch_size=2),
    train_dataset=Dataset.from_dict({"text": [f"number {number}" for number in range(8)]}),
    processing_class=AutoTokenizer.from_pretrained(gpt2_folder()),
)
if options.attach is not None:
    from trainhooks.adapters.transformers import TransformersAdapter

    TransformersAdapter(own_hooks()).attach(trainer)
trainer.train()
finish(model)
