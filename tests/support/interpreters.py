"""Prints a PATH that leads to the newer Pythons. One that is missing is fetched, or else reported."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

VERSIONS = "3.12", "3.13", "3.14"
CACHE = Path(__file__).parents[2] / ".cache"


def find(version):
    """pyenv hides the versions that are not selected behind commands that fail, so each is tried."""
    pyenv = Path(os.environ.get("PYENV_ROOT", "~/.pyenv")).expanduser()
    folders = [*map(Path, os.get_exec_path()), *pyenv.glob("versions/*/bin"), CACHE / f"python{version}/bin"]
    for python in (folder / f"python{version}" for folder in folders):
        if python.exists() and subprocess.run([python, "-V"], capture_output=True).returncode == 0:
            return python
    return None


def fetch(version):
    if shutil.which("micromamba"):
        where = ["--prefix", CACHE / f"python{version}", "--channel", "conda-forge", "--override-channels"]
        subprocess.run(
            ["micromamba", "create", "--yes", "--quiet", *where, f"python={version}"], stdout=sys.stderr
        )
    return find(version)


def linked(version, python):
    """Alone in a folder, so that its `python3` and `pip` do not hide the user's."""
    link = CACHE / "bin" / f"python{version}"
    link.parent.mkdir(parents=True, exist_ok=True)
    link.unlink(missing_ok=True)
    link.symlink_to(python.resolve())


if __name__ == "__main__":
    for version in VERSIONS:
        if python := find(version) or fetch(version):
            linked(version, python)
        else:
            print(f"NOT TESTED: Python {version}. Install it, or micromamba to fetch it.", file=sys.stderr)
    print(f"{CACHE / 'bin'}{os.pathsep}{os.environ['PATH']}")
