import os

import torch
from common import Net, Rows, finish, options, own_hooks
from transformers import EarlyStoppingCallback, PrinterCallback, Trainer, TrainingArguments

torch.manual_seed(0)
for fold in range(options.folds):
    several = "RANK" in os.environ
    arguments = TrainingArguments(
        "own",
        use_cpu=True,
        disable_tqdm=True,
        num_train_epochs=4,
        per_device_train_batch_size=4,
        gradient_accumulation_steps=2,
        learning_rate=0.01,
        logging_steps=1,
        eval_strategy="epoch",
        save_strategy="steps" if options.resume else "no",
        save_steps=2,
        save_total_limit=1,
        save_only_model=not options.resume,
        metric_for_best_model="loss" if options.patience else None,
        seed=fold,
        ddp_backend="gloo" if several else None,
        ddp_find_unused_parameters=False,
    )
    model = Net()
    stopper = [EarlyStoppingCallback(options.patience, 100)] if options.patience else []
    data = {"train_dataset": Rows(64 if several else 32), "eval_dataset": Rows(4)}
    trainer = Trainer(model, arguments, **data, callbacks=stopper)
    trainer.remove_callback(PrinterCallback)
    if options.attach is not None:
        from trainhooks.adapters.transformers import TransformersAdapter

        TransformersAdapter(own_hooks()).attach(trainer)
    trainer.train(bool(options.resume and os.listdir("own")))
    finish(model, fold)
    trainer.evaluate()
