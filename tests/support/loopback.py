"""Keeps tests and benchmarks, and the processes they start, on 127.0.0.1."""

import atexit
import os
import runpy
import shutil
import tempfile
from pathlib import Path

GUARD = Path(__file__).parent / "guard"
NOWHERE = "http://127.0.0.1:9"

SWITCHES = {
    "COMET_AUTO_LOG_ENV_DETAILS": "false",  # else it asks the cloud metadata address
    "COMET_ERROR_TRACKING_ENABLE": "false",  # else it reports to Sentry
    "COMET_URL_OVERRIDE": f"{NOWHERE}/clientlib/",
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": NOWHERE,  # a test cluster reports even with stats off
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # on every system: bind to 127.0.0.1
    "HF_UPDATE_DOWNLOAD_COUNTS": "0",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_ENDPOINT": NOWHERE,
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "WANDB_MODE": "offline",
    "WANDB_BASE_URL": NOWHERE,  # its uploader is not Python, so the guard would not see it
    "WANDB_ERROR_REPORTING": "false",
    "GLOO_SOCKET_IFNAME": "lo",
}


def confine():
    """Switch off every known call out, and guard this process and its children against the rest.

    Call it before importing comet_ml, datasets or ray. Returns the file that lists refused addresses.
    """
    home = Path(tempfile.mkdtemp(prefix="trainhooks-home-"))
    owner = os.getpid()
    atexit.register(lambda: os.getpid() == owner and shutil.rmtree(home, ignore_errors=True))
    # Even with usage stats off, Ray asks the cloud metadata address unless this file names a provider.
    (home / "ray_bootstrap_config.yaml").write_text("provider:\n  type: local\n")
    refused = home / "refused-addresses"
    refused.touch()
    for name in ("COMET_API_KEY", "HF_TOKEN", "WANDB_API_KEY", "TRAINHOOKS_PLUGINS", "TRAINHOOKS_DISABLE"):
        os.environ.pop(name, None)
    paths = [str(GUARD), str(Path(__file__).parents[2]), os.environ.get("PYTHONPATH", "")]
    os.environ.update(
        SWITCHES,
        HOME=str(home),
        HF_HOME=str(home / "huggingface"),
        RAY_TMPDIR=str(home),  # else `ray.init()` joins a cluster that another test process has started
        LOOPBACK_GUARD_LOG=str(refused),
        PYTHONPATH=os.pathsep.join(filter(None, paths)),
    )
    runpy.run_path(str(GUARD / "sitecustomize.py"))["install"]()
    return refused
