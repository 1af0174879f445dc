"""Small plugins that several test modules, and the processes they start, have in common."""

from trainhooks import hookimpl


class Act:
    """Stops the run, or raises, when one event comes at one iteration on one rank."""

    all_ranks = True

    def __init__(self, event, iteration, *, error=None, rank=0, critical=False):
        self.moment = event, iteration, rank
        self.error, self.critical = error, critical

    def reach(self, run, event):
        if (event, run.iteration, run.rank) == self.moment:
            if self.error:
                raise self.error
            run.stop(f"asked in {event}")

    @hookimpl
    def on_run_start(self, run):
        self.reach(run, "run_start")

    @hookimpl
    def on_params(self, run):
        self.reach(run, "params")

    @hookimpl
    def on_epoch_start(self, run):
        self.reach(run, "epoch_start")

    @hookimpl
    def on_metrics(self, run, stage):
        self.reach(run, stage)

    @hookimpl
    def on_iteration_end(self, run):
        self.reach(run, "iteration_end")

    @hookimpl
    def on_epoch_end(self, run):
        self.reach(run, "epoch_end")

    @hookimpl
    def on_checkpoint(self, run):
        self.reach(run, "checkpoint")

    @hookimpl
    def on_run_end(self, run):
        self.reach(run, "run_end")


class Counter:
    """Counts iterations in its saved state."""

    def __init__(self):
        self.count = 0
        self.count_at_start = None

    @hookimpl
    def on_run_start(self):
        self.count_at_start = self.count

    @hookimpl
    def on_iteration_end(self):
        self.count += 1

    def state_dict(self):
        return {"count": self.count}

    def load_state_dict(self, state):
        self.count = state["count"]


class Samples:
    """After each evaluation, logs an image that is as red as the iteration is high, and a table."""

    def __init__(self):
        self.rows = []

    @hookimpl
    def on_batch(self, stage, index):
        if stage != "train":
            self.rows.append({"stage": stage, "batch": index})

    @hookimpl
    def on_eval_end(self, run, stage):
        from PIL import Image

        rows, self.rows = self.rows, []
        run.log_image("samples", Image.new("RGB", (2, 2), (run.iteration, 0, 0)), stage)
        run.log_table("predictions", rows, stage)
