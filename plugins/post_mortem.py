"""`post-mortem`: saves the batches of a step that went wrong."""

from __future__ import annotations

import contextlib
import dataclasses
import math
import os
from collections import deque
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from trainhooks import OtherRankError, Run, get_logger, hookimpl
from trainhooks.support import RecentValues, checked, gradient_norms, replacing

__all__ = ["PostMortem"]

log = get_logger(__name__)

_FILE_VERSION = 1
_KEPT_AT_EACH_END = 5  # the first cases of a run, and its latest
_MAX_BATCHES = 1024
_MAX_DEPTH = 16
_WINDOW = 20
_SPIKE = "a spike"
_NOT_FINITE = "a loss or a gradient that is not finite"


@dataclasses.dataclass
class _Step:
    """What this rank has seen of one step."""

    number: int
    batches: deque[tuple[Any, dict[str, Any]]] = dataclasses.field(  # each with its losses
        default_factory=lambda: deque(maxlen=_MAX_BATCHES)
    )
    norms: list[tuple[Any, float]] = dataclasses.field(default_factory=list)  # by parameter
    is_updated: bool = False
    trouble: str | None = None

    def losses(self) -> list[float]:
        """For each batch, the loss named `loss`, or else the sum of its losses."""
        chosen = [[one["loss"]] if "loss" in one else one.values() for _, one in self.batches if one]
        return [
            sum(float(loss.mean() if getattr(loss, "ndim", 0) else loss) for loss in one) for one in chosen
        ]


class PostMortem:
    """At a non-finite loss or gradient, a spike or a crash, has each rank save that step's batches.

    Args:
        directory: Where each case gets a folder, with a file for each rank.
    """

    all_ranks = True
    critical = False

    @checked
    def __init__(self, directory: str | os.PathLike[str] = "post-mortem") -> None:
        self._directory = Path(directory).absolute()

    @hookimpl
    def on_run_start(self, run: Run) -> None:
        self._step = _Step(run.step + 1)
        self._last_step = _Step(run.step)
        self._recent_losses = RecentValues(window=_WINDOW)
        self._recent_norms = RecentValues(window=_WINDOW)
        self._files: list[Path] = []
        self._cases: dict[int, tuple[str, float]] = {}  # by step: what was wrong, and this rank's worst loss
        self._logged_until = run.step

    @hookimpl
    def on_batch_start(self, batch: Any) -> None:
        # A step may take the labels out of its batch.
        self._step.batches.append((dict(batch) if isinstance(batch, Mapping) else batch, {}))

    @hookimpl
    def on_batch_losses(self, losses: Mapping[str, Any]) -> None:
        for name, loss in losses.items() if self._step.batches else ():
            self._step.batches[-1][1].setdefault(name, loss)

    @hookimpl(tryfirst=True)  # before a plugin that clips
    def on_gradients(self, optimizer: Any) -> None:
        self._step.norms += gradient_norms(optimizer)

    @hookimpl
    def on_update(self) -> None:
        self._step.is_updated = True

    @hookimpl
    def on_iteration_end(self, run: Run) -> None:
        step = self._step
        if run.step < step.number:
            return
        self._step = _Step(run.step + 1)
        step.trouble = self._find_trouble(run, step)
        if step.trouble not in (None, self._last_step.trouble):  # of several in a row, the first tells most
            self._save(run, step, step.trouble)
        self._compare_notes(run, step)
        # Trouble that one rank alone can see reaches the others a step later.
        self._last_step = step if run.world_size > 1 else _Step(step.number, trouble=step.trouble)

    @hookimpl
    def on_epoch_end(self, run: Run) -> None:
        self.on_iteration_end(run)  # an update may follow the last batch

    @hookimpl
    def on_run_end(self, run: Run, status: str, error: BaseException | None) -> None:
        step = self._step
        last_trouble = self._last_step.trouble
        try:
            trouble = self._find_trouble(run, step)
            is_guards_answer = last_trouble and isinstance(error, FloatingPointError | OtherRankError)
            if status == "failed" and run.kind == "fit" and not is_guards_answer:
                self._save(run, step, trouble or "a crash", error)
            elif trouble and trouble != last_trouble:
                self._save(run, step, trouble)
            self._compare_notes(run, step, is_last_chance=True)
        finally:
            del self._step, self._last_step

    def _find_trouble(self, run: Run, step: _Step) -> str | None:
        losses = step.losses()
        norm = math.hypot(*[norm for _, norm in step.norms])
        is_overflow = run.scaler is not None and not math.isfinite(norm)
        if not all(map(math.isfinite, losses)) or not (math.isfinite(norm) or is_overflow):
            return _NOT_FINITE
        is_spike = bool(losses) and max(losses) > self._recent_losses.add(max(losses))
        if step.norms and not is_overflow:
            # A guard has skipped it, and may know more than these few values tell.
            is_spike |= not step.is_updated and norm > 2 * max(self._recent_norms.values, default=math.inf)
            is_spike |= norm > self._recent_norms.add(norm)
        return _SPIKE if is_spike else None

    def _save(self, run: Run, step: _Step, trouble: str, error: BaseException | None = None) -> None:
        import torch

        losses = step.losses()
        names = {} if run.model is None else {one: name for name, one in run.model.named_parameters()}
        # After a crash there may be gradients of no update. Sharded ones would need the other ranks.
        norms = step.norms or [
            (p, p.grad.float().norm().item()) for p in names if type(p.grad) is torch.Tensor
        ]
        content = {
            "version": _FILE_VERSION,
            "step": step.number,
            "rank": run.rank,
            "reason": trouble,
            "batches": [_plain(batch) for batch, _ in step.batches],
            "losses": losses,
            "gradient_norms": {names.get(one, str(place)): norm for place, (one, norm) in enumerate(norms)},
        }
        path = self._folder(run, step.number) / f"rank-{run.rank}.pt"
        path.parent.mkdir(parents=True, exist_ok=True)
        with replacing(path) as draft:
            torch.save(content, draft)
        if isinstance(error, torch.cuda.OutOfMemoryError) and torch.cuda.is_initialized():
            torch.cuda.memory._dump_snapshot(str(path.with_suffix(".cuda-memory.pickle")))
        self._files.append(path)
        if len(self._files) > 2 * _KEPT_AT_EACH_END:
            _remove(self._files.pop(_KEPT_AT_EACH_END))
        self._tell(run, step.number, trouble, max(losses, key=_badness, default=-math.inf))

    def _tell(self, run: Run, number: int, trouble: str, loss: float) -> None:
        self._cases = {step: case for step, case in self._cases.items() if step > number - 100}
        self._cases[number] = (trouble, loss)
        run.share("post-mortem", self._cases)

    def _compare_notes(self, run: Run, step: _Step, *, is_last_chance: bool = False) -> None:
        """Add this rank's file to the cases of the others, and log each case once all ranks have."""
        if run.world_size == 1 and not self._cases:
            return
        cases = {**run.share("post-mortem"), run.rank: self._cases}
        unlogged = {number for own in cases.values() for number in own if number > self._logged_until}
        for number in sorted(unlogged):
            trouble = next(own[number][0] for own in cases.values() if number in own)
            in_hand = {one.number: one for one in (step, self._last_step)}
            if number not in self._cases and number in in_hand:
                self._save(run, in_hand[number], trouble)
            elif number not in self._cases:
                self._tell(run, number, trouble, -math.inf)
            cases[run.rank] = self._cases
            losses = {rank: own[number][1] for rank, own in cases.items() if number in own}
            if len(losses) < run.world_size and not is_last_chance:
                return
            self._logged_until = number
            worst = max(losses, key=lambda rank: _badness(losses[rank]))
            if run.rank == min(losses):
                folder = str(self._folder(run, number))
                found = {"step": number, "worst_rank": worst, "folder": folder, "loss": losses[worst]}
                log.warning(f"post-mortem of {trouble}", **found)

    def _folder(self, run: Run, step: int) -> Path:
        return self._directory / f"{run.id[:8]}-step-{step}"


def _badness(loss: float) -> float:
    return math.inf if math.isnan(loss) else loss


def _remove(path: Path) -> None:
    path.unlink(missing_ok=True)
    with contextlib.suppress(OSError):  # another rank's file is still there
        path.parent.rmdir()


def _plain(value: Any, depth: int = 0) -> Any:
    """A batch as tensors and plain data, which `torch.load` opens without the user's code."""
    import torch

    if value is None or type(value) in (bool, int, float, str, bytes):
        return value
    if isinstance(value, torch.Tensor):
        return torch.Tensor.as_subclass(value.detach().to("cpu", copy=True), torch.Tensor)
    if depth >= _MAX_DEPTH:
        return repr(value)
    if isinstance(value, Mapping):
        return {str(key): _plain(item, depth + 1) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item, depth + 1) for item in value]
    for method in ("tolist", "to_pydict"):  # NumPy's and Arrow's
        if hasattr(value, method):
            return _plain(getattr(value, method)(), depth + 1)
    return _plain(vars(value), depth + 1) if getattr(value, "__dict__", None) else repr(value)
