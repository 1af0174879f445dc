"""The journal's format: one JSON object a line, described in docs/formats.md."""

from __future__ import annotations

import functools
import json
import math
import re
from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple, get_args

from .._values.errors import describe
from .._values.metrics import MAX_DEPTH, ReadOnly
from .._values.secrets import redact
from ..specs import EVENTS, ArtifactKind, Kind, Scope, Status

FORMAT_VERSION = 2
MAX_LINE_BYTES = 16 << 20
_MAX_ERROR_CHARS = 10_000
OPENING = b'{"event":"run_start",'

Record = dict[str, Any]
SeriesKey = tuple[str, str, str]  # stage, name, and a metric's scope or an artifact's kind

# Plain JSON has no words for these, and pandas refuses a whole number beyond 64 bits.
_NON_FINITE = {"NaN": math.nan, "Infinity": math.inf, "-Infinity": -math.inf}
_INT64 = range(-(2**63), 2**63)

dumps = json.JSONEncoder(separators=(",", ":"), allow_nan=False, check_circular=False).encode


def encode_float(value: float) -> float | str:
    if math.isfinite(value):
        return value
    return "NaN" if math.isnan(value) else "Infinity" if value > 0 else "-Infinity"


def encode_param(value: Any) -> Any:
    """A param may be any text, "NaN" too, so its odd numbers are tagged, and `$` keys are escaped."""
    if isinstance(value, float) and not math.isfinite(value):
        return {"$float": encode_float(value)}
    if type(value) is int and value not in _INT64:
        return {"$int": hex(value)}
    if isinstance(value, Mapping):
        return {"$" + key if key[:1] == "$" else key: encode_param(item) for key, item in value.items()}
    return [encode_param(item) for item in value] if isinstance(value, list) else value


def encode(event: str, arguments: Mapping[str, Any]) -> Record:
    """A hook's arguments as JSON data."""
    types = EVENTS[event].arguments
    return {name: _CODECS[types[name]].write(value) for name, value in arguments.items()}


def decode(line: bytes) -> Record:
    """One line's record, checked. A `ValueError` says what is wrong with it."""
    try:
        record = fastest_loads()(line)
    except (ValueError, RecursionError):
        record = _loads_with_care(line)
    event = record.get("event") if isinstance(record, dict) else None
    if event == "run_start" and type(version := record.get("version")) is int and version > FORMAT_VERSION:
        raise NewerVersion(
            f"the journal has format version {version}, and this trainhooks reads up to {FORMAT_VERSION}"
        )
    if not isinstance(event, str) or event not in _FIELDS:
        raise ValueError("it is not an object whose 'event' names a known event")
    checked: Record = {"event": event, **_UNSET}
    for name, read in _FIELDS[event].items():
        try:
            if (value := record.get(name)) is not None or name not in _UNSET:
                checked[name] = read(value)
        except (TypeError, ValueError, KeyError, OverflowError):
            raise ValueError(f"its {name!r} is missing or has a wrong value") from None
    return _upgrade(checked)


def points_of(record: Record) -> dict[SeriesKey, Any]:
    """What a record puts on charts: the values of its metrics, or the path of its artifact."""
    if record["event"] == "artifact":
        return {(record["stage"], record["name"], record["kind"]): record["path"]}
    metrics = record.get("metrics", {})
    return {(record["stage"], name, record["scope"]): value for name, value in metrics.items()}


def is_batch_loss(series: SeriesKey) -> bool:
    _, name, scope = series
    return scope == "batch" and "loss" in name.lower()


def without(record: Record, series: Collection[SeriesKey]) -> Record | None:
    """The record less its points of these series, or `None` if it has no others."""
    points = points_of(record)
    kept = {key[1]: value for key, value in points.items() if key not in series}
    if len(kept) == len(points):
        return record
    return {**record, "metrics": ReadOnly(kept)} if kept else None


def _upgrade(record: Record) -> Record:
    """Version 1 counts no steps and names no job. Its parents are found in `lineage`."""
    if record["step"] is None:
        record["step"] = record["iteration"]
    if record["event"] == "run_start":
        record["job_id"] = record["job_id"] or record["id"]
    return record


@functools.cache
def fastest_loads() -> Callable[[bytes], Any]:
    try:
        import orjson
    except ImportError:
        return _loads_with_care
    return orjson.loads


def _loads_with_care(line: bytes) -> Any:
    try:
        return json.loads(line.decode("utf-8-sig"))
    except UnicodeDecodeError:
        raise ValueError("it is not UTF-8 text (a journal must not be saved as UTF-16, say)") from None
    except json.JSONDecodeError as error:
        raise ValueError(f"it is not valid JSON ({error.msg}, column {error.pos + 1})") from None
    except RecursionError:
        raise ValueError("it is nested too deeply") from None


class NewerVersion(ValueError):
    pass


_Read = Callable[[Any], Any]


def _checked(is_right: Callable[[Any], object]) -> _Read:
    def read(value: Any) -> Any:
        if not is_right(value):
            raise ValueError
        return value

    return read


def _optional(read: _Read) -> _Read:
    return lambda value: None if value is None else read(value)


def _fields(**fields: _Read) -> _Read:
    return lambda value: {name: read(_object(value).get(name)) for name, read in fields.items()}


def _count(value: Any) -> int:
    if type(value) is not int or not 0 <= value < 2**63:
        raise ValueError
    return value


_text = _checked(lambda value: type(value) is str)
_object = _checked(lambda value: type(value) is dict)
_seconds = _checked(lambda value: type(value) in (int, float) and 0 <= value < 1e11)
_stats = _fields(calls=_count, failures=_count, seconds=_seconds, last_error=_optional(_text))


def _number(value: Any) -> float:
    return float(value) if type(value) in (int, float) else _NON_FINITE[value]


def _metrics(value: Any) -> ReadOnly[float]:
    return ReadOnly({name: v if type(v) is float else _number(v) for name, v in _object(value).items()})


def _param(value: Any, depth: int = 0) -> Any:
    if depth > MAX_DEPTH + 2:
        raise ValueError
    if type(value) is list:
        return [_param(item, depth + 1) for item in value]
    if type(value) is not dict:
        return value
    if "$float" in value:
        return _NON_FINITE[value["$float"]]
    if "$int" in value:
        return int(value["$int"], 16)
    return {key[1:] if key[:2] == "$$" else key: _param(item, depth + 1) for key, item in value.items()}


def _encode_error(error: BaseException | None) -> dict[str, str] | None:
    if error is None:
        return None
    name = type(error).__name__
    return {"type": name, "text": redact(describe(error)[len(name) + 2 :])[:_MAX_ERROR_CHARS]}


class _Codec(NamedTuple):
    read: _Read
    write: Callable[[Any], Any] = lambda value: value


# By an argument's type, as `specs` writes it.
_CODECS = {
    "int": _Codec(_count),
    "str": _Codec(_text),
    "ArtifactKind": _Codec(_checked(get_args(ArtifactKind).__contains__)),
    "Scope": _Codec(_checked(get_args(Scope).__contains__)),
    "Status": _Codec(_checked(get_args(Status).__contains__)),
    "Mapping[str, float]": _Codec(_metrics, lambda values: {n: encode_float(v) for n, v in values.items()}),
    "Mapping[str, Any]": _Codec(lambda value: ReadOnly(_object(_param(value))), encode_param),
    "BaseException | None": _Codec(_optional(_fields(type=_text, text=_text)), _encode_error),
}
# The attributes of `run` that the first line holds.
RUN_FIELDS = {
    # It becomes part of file names.
    "id": _checked(lambda value: re.fullmatch(r"[A-Za-z0-9_-]{1,64}", value)),
    "kind": _checked(get_args(Kind).__contains__),
    "framework": _text,
    "rank": _count,
    "world_size": _count,
    "resumed": _checked(lambda value: type(value) is bool),
    "job_id": _optional(_text),
    "parent_id": _optional(_text),
    "name": _optional(_text),
}
_OPTIONAL = {"step": _count, "total_iterations": _count, "stop_reason": _text, "for": _text}
_UNSET = dict.fromkeys(_OPTIONAL)
_COMMON = {"time": _seconds, "iteration": _count, "epoch": _count, **_OPTIONAL}
_process = _fields(host=_text, namespace=_optional(_text), pid=_count, born=_optional(_text))
_FIELDS: dict[str, dict[str, _Read]] = {
    event.name: _COMMON
    | {name: _CODECS[kind].read for name, kind in event.arguments.items() if name != "run"}
    for event in EVENTS.values()
    if not event.live
}
_FIELDS["run_start"] |= {
    "version": _checked(lambda value: type(value) is int and value >= 1),
    **RUN_FIELDS,
    "process": _optional(_process),
}
_FIELDS["run_end"] |= {
    "plugins": lambda value: {name: _stats(item) for name, item in _object(value or {}).items()},
    "lost": lambda value: _count(value or 0),
    "requeue": bool,
}
