"""A mix that goes on from a saved position with other weights or other sources.

The position lists each stream that was ever mixed in, and each set of weights with the row from which it
holds. So a bookmark from before a change still leads to the right rows.
"""

from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import replace

from .._state import Order, Position, Share, dealt
from .mix import Mix
from .pack import Mark, Pack
from .source import SourceRows
from .step import Step


def outer_mix(step: Step[SourceRows]) -> Mix:
    """That of an endless stream."""
    mix = step.documents if isinstance(step, Pack) else step
    assert isinstance(mix, Mix)
    return mix


def _with_mix(step: Step[SourceRows], mix: Mix) -> Step[SourceRows]:
    return replace(step, documents=mix) if isinstance(step, Pack) else mix


def continued(
    step: Step[SourceRows], at: Position, new_order: Callable[[SourceRows], Order]
) -> tuple[Step[SourceRows], Position]:
    """The mix with its parts in the position's order, and the position with today's parts and weights."""
    mix = outer_mix(step)
    parts = {part[0]: part for part in at.parts}
    unassigned = iter(() if parts else at.orders)
    for name, part in mix.parts.items():
        if part and name not in parts:
            signature = part.signature
            orders = [next(unassigned, None) or new_order(source) for source in part.sources]
            parts[name] = name, (signature.data, signature.settings, signature.code, signature.python), orders
    given = {**mix.parts, **mix.unused}
    shares = dict.fromkeys(mix.unused, 0.0) | dict(zip(mix.parts, mix.phases[0][1], strict=True))
    weights = [shares.get(name) for name in parts]
    # A part that had no weight may come or go without a change to the turns.
    changed = not at.mixes or [one or 0 for one in at.mixes[-1][1]] != [one or 0 for one in weights]
    return _with_mix(step, replace(mix, parts={name: given.get(name) for name in parts})), at._replace(
        parts=list(parts.values()),
        orders=[order for name, _, orders in parts.values() if name in given for order in orders],
        mixes=[*at.mixes, (at.row, weights)] if changed else at.mixes,
    )


def with_phases(step: Step[SourceRows], at: Position, index: int, starts: Sequence[int]) -> Step[SourceRows]:
    """The step of one virtual rank, with each change of weights whose place in its mix is known."""
    if isinstance(step, Mix):
        starts = [dealt(row, index, at.ranks) for row, _ in at.mixes[1:]]
    phases = [(start, weights) for start, (_, weights) in zip([0, *starts], at.mixes, strict=False)]
    return _with_mix(step, replace(outer_mix(step), phases=phases))


def past_changes(step: Step[SourceRows], at: Position, index: int) -> Share:
    """A virtual rank's bookmark at the last change, if the mix is packed and the bookmark is older.

    New weights hold from the first document that no row has begun.
    """
    rows, bookmark, starts = at.shares[index]
    for row, weights in at.mixes[len(starts) + 1 :] if isinstance(step, Pack) else ():
        rows = dealt(row, index, at.ranks)
        earlier = with_phases(step, at, index, starts)
        mark = Mark.of(bookmark)
        if mark.row != rows:
            with closing(earlier.read(0, rows, bookmark)) as chunks:
                mark = next(chunks).bookmark_at(rows)
        starts = [*starts, mark.document + bool(mark.offset)]
        if mark.offset and weights[outer_mix(earlier).turns(mark.document, starts[-1])[0]] is None:
            mark = mark._replace(document=starts[-1], offset=0)  # its source is gone, so it ends here
        bookmark = mark._replace(checksum=None)
    return rows, bookmark, starts
