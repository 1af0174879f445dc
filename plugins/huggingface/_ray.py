"""A dataset object as a Ray datasource."""

from typing import Any

from trainhooks import ConfigError
from trainhooks.streams import StreamDatasource

from ._options import Options
from ._resolve.kinds import opener_for


class HuggingFaceDatasource(StreamDatasource):
    """A `datasets.Dataset` or `IterableDataset`, for `ray.data.read_datasource`.

    The rows are those that iterating the dataset gives. The read is split among tasks only where
    that is known not to change them.
    """

    def __init__(self, dataset: Any, batch_size: int = 4096) -> None:
        opener = opener_for(dataset, {})
        if opener is None:
            raise ConfigError(
                f"Expected a datasets.Dataset or IterableDataset, not {type(dataset).__name__}."
            )
        super().__init__(opener(Options()), batch_size)
