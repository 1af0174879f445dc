"""The `trainhooks` command."""

import sys

from trainhooks import ConfigError, require_extra

__all__ = ["main"]


def main() -> None:
    try:
        require_extra("cli", "click")
    except ConfigError as error:
        sys.exit(f"Error: {error}")
    from ._app import app

    app(prog_name="trainhooks")
