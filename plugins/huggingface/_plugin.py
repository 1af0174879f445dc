"""The plugin: answers `read_dataset`."""

from collections.abc import Mapping
from typing import Any

from trainhooks import hookimpl, require_extra, streams


class HuggingFace(streams.SourcePlugin):
    """Makes `hooks.read_dataset` read Hub datasets, data files and `datasets` objects."""

    def __init__(self) -> None:
        require_extra("huggingface", "datasets", "pyarrow", "cloudpickle", "httpx2")
        super().__init__()

    @hookimpl
    def read_dataset(self, source: object, options: Mapping[str, Any]) -> Any:
        from ._options import Options
        from ._resolve.kinds import opener_for

        opener = opener_for(source, options)
        if opener is None:
            return None
        checked = Options.parse(options)
        return self.stream(opener(checked), checked)
