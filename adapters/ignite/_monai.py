"""What MONAI's engines have beyond Ignite's. MONAI itself is never imported."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

from ignite.handlers import Checkpoint, DiskSaver


def is_monai(thing: object, name: str) -> bool:
    return any(cls.__module__.startswith("monai.") and cls.__name__ == name for cls in type(thing).__mro__)


def losses_in(output: Any) -> dict[str, Any]:
    """MONAI's output holds the images too, and is split by sample, with the batch's loss in each."""
    sample = output[0] if isinstance(output, list) and output else output
    if not isinstance(sample, Mapping):
        return {}
    return {str(name): value for name, value in sample.items() if str(name).endswith("loss")}


def parts_of(engine: Any) -> tuple[Any, list[Any], Any]:
    """The engine's network, optimizers and GradScaler. Of a GAN, the generator is the model."""
    if not is_monai(engine, "Workflow"):
        return None, [], None
    if hasattr(engine, "optimizer"):
        return getattr(engine, "network", None), [engine.optimizer], getattr(engine, "scaler", None)
    found = {**vars(engine.state), **vars(engine)}
    optimizers = [found[name] for name in ("g_optimizer", "d_optimizer") if name in found]
    return found.get("network", found.get("g_network")), optimizers, None


def as_saver(checkpoint: Any) -> Any:
    """A CheckpointSaver saves only on its own schedule, so requests get a file of their own beside its."""
    if not is_monai(checkpoint, "CheckpointSaver"):
        return checkpoint
    disk = DiskSaver(checkpoint.save_dir, require_empty=False)
    return Checkpoint(checkpoint.save_dict, disk, filename_prefix="requested")


def find(handlers: Iterable[object], name: str) -> list[Any]:
    return [handler for handler in handlers if is_monai(handler, name)]
