"""Names in the form that MLflow takes. A digest keeps changed names apart."""

from __future__ import annotations

import hashlib
import posixpath
import re
from collections.abc import Iterable
from pathlib import PurePosixPath

_MAX_CHARS = 250


class Names(dict[str, str]):
    """Gives the name to use for each of the user's. `taken` are those that the run has.

    A file store keeps each name as a file, so there `a` and `a/b` cannot both be.
    """

    def __init__(self, taken: Iterable[str], *, are_files: bool) -> None:
        self._files = set(taken) if are_files else None
        self._folders = {folder for name in self._files or () for folder in _folders_of(name)}

    def __missing__(self, name: str) -> str:
        fitted = fit(name)
        if self._files is not None:
            if fitted in self._folders or self._files & _folders_of(fitted):
                fitted = _with_digest(fitted.replace("/", "."), name)
            self._files.add(fitted)
            self._folders |= _folders_of(fitted)
        self[name] = fitted
        return fitted


def fit(name: str) -> str:
    """MLflow refuses most signs in a name, and odd paths."""
    is_plain_path = posixpath.normpath(name) == name and not name.startswith((".", "/"))
    if is_plain_path and len(name) <= _MAX_CHARS and re.fullmatch(r"[/\w.\- ]+", name):
        return name
    return _with_digest("/".join(re.sub(r"[^\w\- ]", "_", part) or "_" for part in name.split("/")), name)


def _with_digest(text: str, name: str) -> str:
    digest = hashlib.sha256(name.encode(errors="backslashreplace")).hexdigest()[:8]
    return f"{text[: _MAX_CHARS - 9]}-{digest}"


def _folders_of(name: str) -> set[str]:
    return set(map(str, PurePosixPath(name).parents))
