"""How `toy` takes part in `trainhooks run`, through public names alone."""

import json

from trainhooks.unedited import Framework


class Toy(Framework):
    trainers = {"toy:Trainer": ">=1"}  # noqa: RUF012
    methods = ("fit",)

    def __init__(self, metric: str = "loss"):
        self.metric = metric

    def run(self, trainer, method):
        def write(trainer, folder):
            folder.mkdir(parents=True, exist_ok=True)
            (folder / "state.json").write_text(json.dumps([trainer.done, self.hooks.state_dict()]))
            return trainer.done

        def batches(loop):
            for _ in loop.epochs(1):
                for number in loop.iterations(trainer.remaining()):
                    yield number
                    loop.log_metrics({self.metric: number})
                    if loop.should_save() and fit:
                        fit.save(trainer)

        with self.fit(trainer, write) as fit:
            if fit and fit.checkpoint:
                trainer.done, state = json.loads((fit.checkpoint / "state.json").read_text())
                self.hooks.load_state_dict(state)
            with self.hooks.loop(native=trainer) as loop:
                trainer.run = loop.run
                trainer.fit(batches(loop))
            if fit and loop.run.requeue:
                fit.save(trainer)
            if fit:
                fit.save_final(trainer)
