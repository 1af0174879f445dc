"""Users' programs and files depend on every line of `public-surface.txt`: lines and optional
arguments may be added, and nothing else may change.

To renew the file after an addition: `python -m tests.project.test_public_surface`.
"""

import dataclasses
import importlib
import inspect
import json
import pkgutil
import re
import tempfile
import tomllib
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

import trainhooks
from trainhooks import Hooks, Relay, specs
from trainhooks._loading import config
from trainhooks.cli._app import app
from trainhooks.plugins.huggingface._options import Options
from trainhooks.plugins.journal import Journal
from trainhooks.testing import Job, Recorder

ROOT = Path(__file__).parents[2]
SNAPSHOT = Path(__file__).with_name("public-surface.txt")


def signature(function):
    parameters = [p.replace(annotation=p.empty) for p in inspect.signature(function).parameters.values()]
    return str(inspect.Signature([p for p in parameters if p.name != "self"]))


def members(path, cls):
    if issubclass(cls, Exception):
        yield f"{path}: {cls.__base__.__name__}"
        return
    yield f"{path}{signature(cls)}" if cls.__name__ not in MADE_BY_THE_LIBRARY else path
    for name in sorted(dir(cls)):
        member = inspect.getattr_static(cls, name)
        is_record = dataclasses.is_dataclass(cls) or name in (*getattr(cls, "_fields", ()), "count", "index")
        if name.startswith("_") or hasattr(member, "trainhooks_impl") or is_record:
            continue
        yield f"{path}.{name}{signature(getattr(cls, name)) if inspect.isroutine(member) else ''}"


MADE_BY_THE_LIBRARY = {"History", "Evaluation", "Loop", "Run", "Stream", "TorchStream", "Job"}
NEEDING_RAY = {"huggingface": ["HuggingFaceDatasource"], "streams": ["StreamDatasource"]}


def names():
    found = [module.name for module in pkgutil.walk_packages(trainhooks.__path__, "trainhooks.")]
    for folder in ("plugins", "adapters"):
        found += [
            f"trainhooks.{folder}.{module.name}" for module in pkgutil.iter_modules([str(ROOT / folder)])
        ]
    for module_name in sorted({"trainhooks", *(name for name in found if "._" not in name)}):
        module = importlib.import_module(module_name)
        lazy = NEEDING_RAY.get(module_name.rpartition(".")[2], [])
        for name in (
            [] if module_name == "trainhooks.cli" else sorted([*getattr(module, "__all__", []), *lazy])
        ):
            path, value = f"{module_name}.{name}", getattr(module, name)
            if name in lazy or inspect.isfunction(value):
                yield f"{path}{signature(value)}"
            else:
                yield from members(path, value) if inspect.isclass(value) else [path]
    loop = Hooks().loop()
    for value in (loop, loop.run, Job(), Recorder(), Journal()):
        yield from (f"attribute {type(value).__name__}.{name}" for name in vars(value) if name[0] != "_")


def declarations():
    for name, spec in vars(specs).items():
        if inspect.isfunction(spec) and hasattr(spec, "trainhooks_spec"):
            yield f"hook {name}{signature(spec)}"
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    yield from (
        f"entry point {name} = {value}"
        for name, value in project["entry-points"]["trainhooks.plugins"].items()
    )
    yield from (f"extra {name}" for name in project["optional-dependencies"])
    source = "".join(
        p.read_text()
        for folder in ("hooks", "plugins", "adapters", "cli")
        for p in (ROOT / folder).rglob("*.py")
    )
    yield from (
        f"environment {name}" for name in sorted(set(re.findall(r'"((?:TRAINHOOKS|COMET)_[A-Z_]+)"', source)))
    )
    yield from (f"config key {key}" for key in config._SETTINGS)
    yield from (f"read_dataset option {f.name}={f.default!r}" for f in dataclasses.fields(Options))
    for name, command in app.commands.items():
        yield from (f"command {name} {'/'.join(parameter.opts)}" for parameter in command.params)


def fields(prefix, value):
    if isinstance(value, dict) and value:
        for key, item in value.items():
            yield from fields(f"{prefix}.{key}", item)
    else:
        yield f"{prefix} = {value}" if prefix.endswith(".version") else prefix


def formats(folder):
    pq.write_table(pa.table({"x": [1, 2]}), folder / "rows.parquet")
    journal, relay = Journal(folder), Relay(Recorder, directory=folder / "relay")
    hooks = Hooks([journal, relay, "early-stop", "huggingface"], params={"NAME": 1})
    with hooks.loop() as loop:
        for _ in loop.iterations(hooks.read_dataset(folder / "rows.parquet", batch_size=1, name="NAME")):
            loop.log_metrics({"NAME": 1})
            loop.log_checkpoint(folder)
            loop.run.stop()
    yield from fields("state", hooks.state_dict())
    for line in journal.path.read_text().splitlines():
        record = json.loads(line)
        if "plugins" in record:
            record["plugins"] = {"NAME": record["plugins"]["journal"]}
        yield from fields(f"journal {record.pop('event')}", record)
    yield from fields("delivery", json.loads(Path(f"{relay.path}.delivery").read_text()))


def surface(folder):
    return [*names(), *declarations(), *formats(folder)]


def test_the_public_surface_is_as_recorded(tmp_path):
    assert surface(tmp_path) == SNAPSHOT.read_text().splitlines()


def test_the_core_and_the_plugins_name_no_framework():
    files = [path for folder in ("hooks", "plugins") for path in (ROOT / folder).rglob("*.py")]
    assert [
        path for path in files if re.search("(?i)ignite|lightning|monai|transformers", path.read_text())
    ] == []


def test_the_lower_bounds_are_the_versions_that_make_lowest_installs():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    required = [
        *project["dependencies"],
        *(r for group in project["optional-dependencies"].values() for r in group),
    ]
    bounds = {
        re.sub(r"\[.*\]", "", r).replace(">=", "==") for r in required if not r.startswith("trainhooks")
    }
    assert bounds <= set((ROOT / "constraints-lowest.txt").read_text().splitlines())


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        SNAPSHOT.write_text("\n".join(surface(Path(scratch))) + "\n")
