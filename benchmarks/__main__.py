"""Runs the named benchmarks, or all of them, each in a process of its own."""

import os
import platform
import subprocess
import sys
from pathlib import Path


def main(names):
    scripts = sorted(Path(__file__).parent.glob("[!_]*.py"))
    known = [path.stem for path in scripts if "\ndef main(" in path.read_text()]
    if unknown := set(names) - set(known):
        sys.exit(f"no benchmark is named {', '.join(sorted(unknown))}. The choices are: {', '.join(known)}.")
    print(f"Python {platform.python_version()}, {platform.machine()}, {os.cpu_count()} cores", flush=True)
    failed = [
        name for name in names or known if subprocess.call([sys.executable, "-m", f"benchmarks.{name}"])
    ]
    if failed:
        sys.exit(f"failed: {', '.join(failed)}")


main(sys.argv[1:])
