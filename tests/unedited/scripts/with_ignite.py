import torch
from common import Net, Rows, finish, options, own_hooks
from ignite.engine import Engine, Events, create_supervised_evaluator
from ignite.metrics import MeanSquaredError
from torch.utils.data import DataLoader

torch.manual_seed(0)
model = Net()
optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
validation = DataLoader(Rows(4), batch_size=4)


def step(engine, batch):
    optimizer.zero_grad()
    loss = model.train()(**batch)["loss"]
    loss.backward()
    optimizer.step()
    return loss.item()


trainer = Engine(step)
evaluator = create_supervised_evaluator(
    model.layers,
    {"score": MeanSquaredError()},
    prepare_batch=lambda batch, **_: (batch["x"], batch["labels"]),
)
trainer.add_event_handler(Events.EPOCH_COMPLETED, lambda: evaluator.run(validation))
if options.attach is not None:
    from trainhooks.adapters.ignite import IgniteAdapter

    IgniteAdapter(own_hooks()).attach(trainer, {"val": evaluator}, model=model, optimizers=[optimizer])
evaluator.run(validation)
trainer.run(DataLoader(Rows(32), batch_size=4, shuffle=True), max_epochs=2)
evaluator.run(validation)
finish(model)
