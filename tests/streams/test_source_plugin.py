"""A source from outside the project, `examples/trainhooks-sqlite`, gets all that a stream can do."""

import sqlite3
import sys
import tomllib
from contextlib import closing
from pathlib import Path

import pytest

from tests.support.processes import run_python
from trainhooks import ConfigError, Hooks, StateError

EXAMPLE = Path(__file__).parents[2] / "examples/trainhooks-sqlite"
IDS = [number for number in range(3500) if number % 7]


def write_orders(path):
    with closing(sqlite3.connect(path)) as database, database:
        database.execute("CREATE TABLE orders (id INTEGER PRIMARY KEY, item TEXT)")
        database.executemany("INSERT INTO orders VALUES (?, ?)", [(one, f"item {one}") for one in IDS])
    return f"sqlite:{path}/orders"


def install_example(install):
    points = tomllib.loads((EXAMPLE / "pyproject.toml").read_text())["project"]["entry-points"]
    module, _, plugin = points["trainhooks.plugins"]["sqlite"].partition(":")
    install(module, (EXAMPLE / f"{module}.py").read_text(), {"sqlite": plugin})


@pytest.fixture
def orders(tmp_path, install):
    install_example(install)
    return write_orders(tmp_path / "shop.db")


def train(source, rank, state=None):
    hooks, seen, states = Hooks(["sqlite"]), [], []
    batches = hooks.read_dataset(source, batch_size=100, shuffle=True, shuffle_window=500).to_torch()
    if state:
        hooks.load_state_dict(state)
    with hooks.loop(rank=rank, world_size=2) as loop:
        for _ in loop.epochs(2):
            for batch in loop.iterations(batches):
                seen.append(batch["id"].tolist())
                states.append(hooks.state_dict())
    return seen, states


def test_it_is_shuffled_on_two_ranks_and_resumes_exactly(orders):
    (first, states), (second, _) = train(orders, 0), train(orders, 1)
    one_pass = [number for batch in first[:15] + second[:15] for number in batch]
    assert one_pass != sorted(one_pass) == IDS
    assert first[:15] != first[15:]
    for done in (4, 15, 22):
        assert [train(orders, rank, states[done - 1])[0] for rank in (0, 1)] == [first[done:], second[done:]]


def test_a_changed_table_is_refused(orders, tmp_path):
    state = train(orders, 0)[1][3]
    with closing(sqlite3.connect(tmp_path / "shop.db")) as database, database:
        database.execute("DELETE FROM orders WHERE id = 5")
    with pytest.raises(StateError, match="data is not the same"):
        train(orders, 0, state)


def test_its_options_are_checked_and_followed(orders):
    hooks = Hooks(["sqlite"])
    assert next(iter(hooks.read_dataset(orders, batch_size=1, columns=["item"]))).to_pylist() == [
        {"item": "item 1"}
    ]
    with pytest.raises(ConfigError, match="Did you mean 'shuffle'"):
        hooks.read_dataset(orders, shufle=True)
    with pytest.raises(sqlite3.OperationalError, match="no such column"):
        list(hooks.read_dataset(orders, columns=["price"]))


def test_it_is_short():
    assert len((EXAMPLE / "trainhooks_sqlite.py").read_text().splitlines()) < 60


@pytest.mark.slow
def test_it_needs_no_datasets_library_and_built_in_hooks_load_no_arrow(orders):
    script = f"""
import sys
sys.path.insert(0, {sys.path[0]!r})
from trainhooks import Hooks
Hooks(["huggingface"])
print("pyarrow" in sys.modules, len(Hooks(["sqlite"]).read_dataset({orders!r})), "datasets" in sys.modules)
"""
    assert run_python("-c", script).stdout.split() == ["False", "1", "False"]
