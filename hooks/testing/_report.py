"""Runs a check's scenarios, and reports all that went wrong at once."""

from collections.abc import Callable, Mapping


def describe(error: BaseException) -> str:
    try:
        return f"{type(error).__name__}: {error}" if str(error) else type(error).__name__
    except Exception:  # its `__str__` is broken
        return type(error).__name__


class Finding(Exception):
    """Something that a scenario found wrong, already put in plain words."""


def run_scenarios(subject: str, scenarios: Mapping[str, Callable[[], None]]) -> None:
    problems: dict[str, list[str]] = {}
    first: Exception | None = None
    for title, scenario in scenarios.items():
        try:
            scenario()
        except Exception as error:
            first = first or error
            text = str(error) if isinstance(error, Finding) else f"it raised {describe(error)}"
            problems.setdefault(" ".join([text, *getattr(error, "__notes__", ())]), []).append(title)
    if problems:
        lines = [f"- In {'; in '.join(titles)}: {text}" for text, titles in problems.items()]
        raise AssertionError("\n".join([f"{subject} does not keep the contract.", *lines])) from first
