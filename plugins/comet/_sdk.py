"""Opens an experiment of the Comet SDK, with everything off that the user did not ask for."""

from __future__ import annotations

import contextlib
import inspect
import logging
import os
import random
from collections.abc import Iterator, Mapping
from typing import Any

from trainhooks import ConfigError
from trainhooks.support import keeping_random

from . import _wire

_QUIET: dict[str, Any] = {
    **dict.fromkeys(("log_code", "log_graph", "log_git_metadata", "log_git_patch", "log_env_details"), False),
    **dict.fromkeys(("auto_output_logging", "auto_param_logging", "auto_metric_logging"), False),
    **dict.fromkeys(("auto_log_co2", "parse_args"), False),
    "display_summary_level": 0,
}


def check_sdk_options(options: Mapping[str, Any]) -> None:
    import comet_ml

    known = inspect.signature(comet_ml.ExperimentConfig).parameters
    for name in options:
        if name not in known:
            raise ConfigError(f"the SDK has no option {name!r}. The choices are: {', '.join(sorted(known))}.")


def start_experiment(options: Mapping[str, Any], *, api_key: str | None = None, **where: Any) -> Any:
    """`comet_ml.start(**where)`, which here ends no other experiment and prints no key."""
    with undisturbed():
        import comet_ml

        check_sdk_options(options)
        try:
            with _wire.beside_other_experiments():
                config = comet_ml.ExperimentConfig(**{**_QUIET, **options})
                experiment = comet_ml.start(api_key, mode="get_or_create", experiment_config=config, **where)
        except Exception as error:
            cause = f"{type(error).__name__}: {error}"
        else:
            if experiment.alive or experiment.disabled:
                return experiment
            cause = "the server did not answer, or refused"
    raise ConnectionError(f"Comet opened no experiment ({cause.replace(api_key or chr(0), '***')})")


@contextlib.contextmanager
def undisturbed() -> Iterator[None]:
    # Its error lines quote the API key.
    disabled = logging.root.manager.disable
    logging.disable(logging.CRITICAL)
    unset = [name for name in _wire.NO_TELEMETRY if name not in os.environ]
    os.environ.update({name: _wire.NO_TELEMETRY[name] for name in unset})
    try:
        with keeping_random():
            random.seed()  # the SDK names an archive from it. Seeded, a resumed job would overwrite its first
            yield
    finally:
        for name in unset:
            os.environ.pop(name, None)
        logging.disable(disabled)
