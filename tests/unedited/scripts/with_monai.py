"""Runs the bundle of the MONAI recipe, as `python -m monai.bundle run` does."""

from pathlib import Path

from common import finish, options, own_hooks
from monai.bundle import ConfigWorkflow

bundle = ConfigWorkflow(
    str(Path(__file__).parents[3] / "examples/monai-bundle/train.yaml"), workflow_type="train"
)
bundle.initialize()
parts = {name: bundle.parser.get_parsed_content(name) for name in ("trainer", "evaluator", "network")}
if options.attach is not None:
    from trainhooks.adapters.ignite import IgniteAdapter

    IgniteAdapter(own_hooks()).attach(parts["trainer"], {"val": parts["evaluator"]})
bundle.run()
finish(parts["network"])
