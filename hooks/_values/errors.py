"""The library's exceptions, and the wording that they share."""

from collections.abc import Iterable


class ConfigError(ValueError):
    """A plugin, an option or a config file is wrong. The message names the cause and the fix."""


class StateError(ValueError):
    """Saved state cannot be written or restored as it is."""


class JournalError(ValueError):
    """A journal cannot be read. The message names the file, the line and the cause."""


class OtherRankError(RuntimeError):
    """A critical plugin failed on another rank, so this rank fails with it."""


def suggest(name: str, choices: Iterable[str]) -> str:
    """A sentence that offers the nearest of `choices` to `name`, and lists them all."""
    from difflib import get_close_matches

    known = sorted(choices)
    if not known:
        return "There are none to choose from."
    nearest = get_close_matches(name.lower(), known, n=1)
    guess = f"Did you mean {nearest[0]!r}? " if nearest else ""
    return f"{guess}The choices are: {', '.join(known)}."


def describe(error: BaseException) -> str:
    """An exception's type and text, even if its `__str__` is broken."""
    try:
        text = str(error)
    except Exception:
        text = ""
    return f"{type(error).__name__}: {text}" if text else type(error).__name__
