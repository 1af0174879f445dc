"""Only one rank's state is saved, so the ranks of an endless stream tell each other their bookmarks."""

from collections.abc import Mapping

from trainhooks import Run

from .._state import Progress, dealt


def tell_ranks(run: Run, streams: Mapping[str, Progress]) -> None:
    for progress in streams.values() if run.world_size > 1 else ():
        at = progress.position
        own = {index: one for index, one in enumerate(at.shares) if one[0] == dealt(at.row, index, at.ranks)}
        if own:
            run.share(_topic(progress), own)


def with_news(run: Run | None, progress: Progress) -> Progress:
    """The progress, with the bookmarks that other ranks have told of."""
    at = progress.position
    shares = list(at.shares)
    for news in run.share(_topic(progress)).values() if run and shares else ():
        for index, share in news.items():
            if shares[index][0] < share[0] <= dealt(at.row, index, at.ranks):
                shares[index] = share
    return progress._replace(position=at._replace(shares=shares))


def _topic(progress: Progress) -> str:
    return f"stream {progress.signature.name} {progress.signature.data}"
