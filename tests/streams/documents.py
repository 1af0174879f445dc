"""Documents in memory, a source plugin for them, and a job that trains on simulated ranks."""

import json
from itertools import islice

import pyarrow as pa

from trainhooks import Hooks, hookimpl
from trainhooks.streams import Piece, Source, SourcePlugin, StreamOptions

EOS = 0


class Rows(Piece):
    def __init__(self, rows, counted, log):
        self.held, self.log = rows, log
        self.rows, self.nbytes = len(rows) if counted else None, 100 * len(rows)

    def tables(self):
        for first in range(0, len(self.held), 5):
            self.log.extend(rows := self.held[first : first + 5])
            yield pa.Table.from_pylist(rows)


class Memory(SourcePlugin):
    """Reads a list of pieces, each a list of rows."""

    def __init__(self):
        super().__init__()
        self.read = []

    @hookimpl
    def read_dataset(self, source, options):
        options = dict(options)
        counted = options.pop("counted", True)
        pieces = [Rows(rows, counted, self.read) for rows in source]
        return self.stream(Source(pieces, f"{sum(map(len, source))} rows"), StreamOptions.parse(options))


def in_pieces(rows, size):
    return [rows[first : first + size] for first in range(0, len(rows), size)]


def numbers(start, stop, size):
    return in_pieces([{"id": number} for number in range(start, stop)], size)


def texts(lengths, size, first=1):
    """Documents of so many tokens. No token occurs twice."""
    rows = []
    for length in lengths:
        rows.append({"text": " ".join(map(str, range(first, first + length)))})
        first += length
    return in_pieces(rows, size)


def tokenize(documents):
    return [list(map(int, text.split())) for text in documents]


def as_rows(batch):
    columns = [column.tolist() if hasattr(column, "tolist") else column for column in batch.values()]
    return [row[0] if len(row) == 1 else row for row in zip(*columns, strict=True)]


def train(build, steps=None, *, state=None, rank=0, ranks=1, plugins=(), **options):
    """One rank's rows in each step, and its state after each. `build` is given `read_dataset`."""
    # Saving the generators after each step would take most of the time.
    hooks, seen, states = Hooks([Memory(), *plugins], exact_resume=False), [], []
    batches = build(hooks.read_dataset).to_torch(as_rows, **options)
    if state:
        hooks.load_state_dict(state)
    with hooks.loop(rank=rank, world_size=ranks) as loop:
        for batch in loop.iterations(islice(batches, steps)):
            seen.append(batch)
            states.append(json.loads(json.dumps(hooks.state_dict())))
    return seen, states


def train_all(build, steps=None, *, ranks, step_rows, **options):
    """All ranks' rows in each step, sorted, and rank 0's states."""
    runs = [
        train(build, steps, rank=rank, ranks=ranks, batch_size=step_rows // ranks, **options)
        for rank in range(ranks)
    ]
    return [sorted(flat(step)) for step in zip(*(seen for seen, _ in runs), strict=True)], runs[0][1]


def flat(batches):
    return [row for batch in batches for row in batch]
