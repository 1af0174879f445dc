"""Loaders with persistent workers that a fit reads beside its training data, as for its validation.

Starting the workers draws their seed from torch's generator. An unbroken run has that behind it, so a
resumed one, which must start them again, draws that seed elsewhere.
"""

from __future__ import annotations

import contextlib
import sys
import weakref
from collections.abc import Iterator
from typing import Any

from .loader import is_followed


class OtherLoaders:
    def __init__(self, started_before: int) -> None:
        self._to_start_again = started_before
        self._started: weakref.WeakSet[Any] = weakref.WeakSet()

    def __len__(self) -> int:
        return self._to_start_again + len(self._started)

    @contextlib.contextmanager
    def watched(self) -> Iterator[None]:
        torch = sys.modules["torch"]
        loader_class = torch.utils.data.DataLoader
        make_iterator = loader_class._get_iterator  # private to torch

        def make_and_count(loader: Any) -> Any:
            generator = loader.generator
            if loader.persistent_workers and not is_followed(loader):
                self._started.add(loader)
                if self._to_start_again:
                    self._to_start_again -= 1
                    loader.generator = generator or torch.Generator()
            try:
                return make_iterator(loader)
            finally:
                loader.generator = generator

        loader_class._get_iterator = make_and_count
        try:
            yield
        finally:
            if loader_class._get_iterator is make_and_count:
                loader_class._get_iterator = make_iterator
