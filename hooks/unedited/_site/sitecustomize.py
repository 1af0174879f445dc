"""`trainhooks run` puts this folder on PYTHONPATH, so each Python that its command starts runs this file.

It only waits for a framework to be imported. That Python may be any version, and may not have trainhooks.
"""

from __future__ import annotations

import contextlib
import importlib
import json
import os
import sys
from typing import Any

SETTINGS = os.environ.get("TRAINHOOKS_RUN_SECRET")
TRAINERS = json.loads(SETTINGS)["trainers"] if SETTINGS else {}


def take_part(module: Any) -> None:
    try:
        from trainhooks.unedited._framework import intercept
    except ImportError as error:
        print(f"trainhooks run: no plugins in {sys.executable}: {error}. Install it there", file=sys.stderr)
    else:
        intercept(module, *TRAINERS[module.__name__])


class AfterImport:
    """Finds what the other finders find, and calls `take_part` once a trainer's module has run."""

    def find_spec(self, name: str, path: Any, target: Any = None) -> Any:
        if name not in TRAINERS:
            return None
        later = sys.meta_path[sys.meta_path.index(self) + 1 :]
        spec: Any = next(filter(None, (finder.find_spec(name, path, target) for finder in later)), None)
        if spec:
            execute = spec.loader.exec_module

            def execute_and_take_part(module: Any) -> None:
                execute(module)
                if module.__name__ == name:  # an archive has one loader for all of its modules
                    take_part(module)

            spec.loader.exec_module = execute_and_take_part
        return spec


sys.meta_path.insert(0, AfterImport())
for name in TRAINERS.keys() & sys.modules.keys():
    take_part(sys.modules[name])

# The `sitecustomize` that this one hides takes its place.
sys.path[:] = [folder for folder in sys.path if folder != os.path.dirname(__file__)]
this_module = sys.modules.pop(__name__)
with contextlib.suppress(ModuleNotFoundError):
    importlib.import_module(__name__)
sys.modules.setdefault(__name__, this_module)
