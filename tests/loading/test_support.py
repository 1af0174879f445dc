from __future__ import annotations

import dataclasses
import os
import pickle
import random
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import pytest

from trainhooks import ConfigError, StateError, get_logger, support
from trainhooks._values.options import option_from_text
from trainhooks.support import Count, Fraction, Positive, Rule, Text, Whole, check_options, checked

if TYPE_CHECKING:
    from nowhere import Unknown

Even = Annotated[Count, Rule(lambda number: number % 2 == 0, "an even number")]


class Plugin:
    @checked
    def __init__(
        self,
        every: Count = 1,
        *,
        seconds: Positive | None = None,
        share: Fraction = 0.5,
        pairs: Even = 2,
        mode: Literal["min", "max"] = "min",
        name: Text | None = None,
        folder: str | os.PathLike[str] = ".",
        skip: Sequence[Sequence[Whole]] = (),
        tags: Mapping[str, str] | None = None,
        rows: Iterable[int] = (),
        call: Callable[[], None] | None = None,
        api_key: str | None = None,
        other: Unknown = None,
    ) -> None:
        self.every = every
        self.rows = list(rows)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"every": 0}, "Plugin: 'every' must be a whole number of 1 or more, not 0"),
        ({"every": True}, "not True"),
        ({"every": None}, "not None"),
        ({"seconds": float("nan")}, "a number above 0, not nan"),
        ({"seconds": "3"}, "a number above 0, not '3'"),
        ({"share": 1.5}, "from 0 to 1"),
        ({"pairs": 3}, "an even number"),
        ({"pairs": "x"}, "an even number"),
        ({"mode": "mx"}, "'min' or 'max', not 'mx'"),
        ({"mode": "k" * 40}, "not this str"),
        ({"name": ""}, "not empty"),
        ({"folder": 3}, "text or a path"),
        ({"skip": [[1, -2]]}, "a list .*0 or more"),
        ({"skip": "12"}, "a list"),
        ({"tags": {"a": 1}}, "a mapping"),
        ({"tags": ["a"]}, "a mapping"),
        ({"call": 1}, "a function"),
        ({"api_key": 12345}, "text, not this int"),
        ({"evry": 1}, "no option 'evry'. Did you mean 'every'"),
    ],
)
def test_an_argument_that_does_not_fit_is_refused(options, message):
    with pytest.raises(ConfigError, match=message):
        Plugin(**options)


def test_arguments_that_fit_arrive():
    plugin = Plugin(3, seconds=2, folder=Path(), skip=[(1, 2)], rows=iter([1, 2]), other=object())
    assert (plugin.every, plugin.rows) == (3, [1, 2])
    with pytest.raises(ConfigError, match="'every'"):
        Plugin(0)


def test_numpys_numbers_arrive_as_pythons():
    np = pytest.importorskip("numpy")
    assert type(Plugin(np.int64(3), share=np.float32(0.5)).every) is int


@checked
@dataclasses.dataclass(frozen=True)
class Settings:
    size: Count
    tags: list[str] = dataclasses.field(default_factory=list)


def test_a_dataclass_is_checked_and_pickles():
    assert pickle.loads(pickle.dumps(Settings(2))) == Settings(size=2)
    with pytest.raises(ConfigError, match="Settings: 'size' must be"):
        Settings(0)
    with pytest.raises(ConfigError, match="reader needs the option 'size'"):
        check_options("reader", Settings, {})


@pytest.mark.parametrize(
    ("name", "text", "value"),
    [("name", "2024", "2024"), ("name", "null", None), ("every", "3", 3), ("skip", "[[1,2]]", [[1, 2]])],
)
def test_text_from_a_command_line_is_read_as_its_option_takes_it(name, text, value):
    assert option_from_text(Plugin, name, text) == value


@pytest.mark.parametrize(
    ("metric", "direction"),
    [("val_loss", "min"), ("dice_loss", "min"), ("val/meanDice", "max"), ("acc5", "max"), ("lr", None)],
)
def test_a_metrics_name_tells_its_direction(metric, direction):
    assert support.direction_of(metric) == direction


def test_each_warning_comes_once(caplog):
    warn = support.WarnOnce(get_logger("mine"))
    for name in "aab":
        warn("skipped", name=name)
    assert caplog.messages == ["skipped name=a", "skipped name=b"]


def test_a_state_from_a_newer_release_is_refused():
    assert support.version_of({"version": 1}, 2, "ema") == 1
    for state in ({"version": 3}, {"version": True}, {}, None):
        with pytest.raises(StateError, match=r"ema.*upgrade trainhooks"):
            support.version_of(state, 2, "ema")


def test_a_file_is_replaced_whole_or_not_at_all(tmp_path):
    path = tmp_path / "file"
    with support.replacing(path) as draft:
        Path(draft).write_text("first")
    with pytest.raises(KeyError), support.replacing(path) as draft:
        Path(draft).write_text("sec")
        raise KeyError
    assert [(found.name, found.read_text()) for found in tmp_path.iterdir()] == [("file", "first")]


def test_random_is_put_back():
    before = random.getstate()
    with support.keeping_random():
        random.random()
    assert random.getstate() == before
