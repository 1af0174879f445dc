"""What a mixed or packed stream tells others while it feeds training: the other ranks, and the trackers."""

from __future__ import annotations

from collections import Counter
from typing import TYPE_CHECKING

from trainhooks import Run

from ._state import Position, Progress, dealt

if TYPE_CHECKING:
    from ._order import SourceRows
    from ._step import Step

EVERY = 20  # iterations; by default the ranks agree as often


def tell_ranks(run: Run, progress: Progress) -> None:
    """Only one rank's state is saved, so it must hold a recent bookmark of every virtual rank."""
    at = progress.position
    own = {
        index: share for index, share in enumerate(at.shares) if share[0] == dealt(at.row, index, at.ranks)
    }
    if own:
        run.share(_topic(progress), own)


def with_news(run: Run, progress: Progress) -> Progress:
    """The progress, with the bookmarks that other ranks have told of."""
    at = progress.position
    if not at.shares:
        return progress
    shares = list(at.shares)
    for news in run.share(_topic(progress)).values():
        for index, share in news.items():
            if shares[index][0] < share[0] <= dealt(at.row, index, at.ranks):
                shares[index] = share
    return progress._replace(position=at._replace(shares=tuple(shares)))


def _topic(progress: Progress) -> str:
    return f"stream {progress.signature!r}"


def metrics(step: Step[SourceRows], at: Position) -> dict[str, float]:
    """Each source's rows and passes, over all virtual ranks."""
    places = [(dealt(at.row, index, at.ranks), share[1]) for index, share in enumerate(at.shares)]
    tallies = [
        step.over(source.in_share(index) for source in step.sources).tally(at.pass_index, *place, len(places))
        for index, place in enumerate(places)
    ] or [step.tally(at.pass_index, at.row, at.bookmark, 1)]
    names = [source.name for source in step.sources]
    found, uses = {}, Counter(names)
    for index, (name, parts) in enumerate(zip(names, zip(*tallies, strict=True), strict=True)):
        label = name if uses[name] == 1 else f"{name}-{index}"
        found[f"stream/{label}/passes"] = sum(part.passes for part in parts) / len(parts)
        found[f"stream/{label}/rows"] = sum(part.rows for part in parts)
    return found
