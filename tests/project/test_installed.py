"""The project as its users get it: built, and installed outside the checkout."""

import importlib.metadata
import os
import shutil
import subprocess
import sys
import venv

import pytest

from tests.project.test_docs import ROOT, code_blocks
from tests.support.processes import run_python

pytestmark = pytest.mark.slow

PIP = ["-m", "pip", "--isolated", "--quiet", "--no-cache-dir", "--disable-pip-version-check"]
OFFLINE = ["--no-index", "--no-build-isolation"]
WITHOUT_CACHES = shutil.ignore_patterns("__pycache__", "build", "*.egg-info")
README = code_blocks(ROOT / "README.md")


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    folder = tmp_path_factory.mktemp("source")
    for name in ("hooks", "plugins", "adapters", "cli"):
        shutil.copytree(ROOT / name, folder / name, ignore=WITHOUT_CACHES)
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, folder)
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for command in (["init", "-q"], ["add", "."], ["commit", "-qm", "source"]):
        subprocess.run([*git, *command], cwd=folder, check=True)
    return folder


@pytest.fixture(scope="module")
def bare_python(source, tmp_path_factory):
    """An environment with the wheel, the example plugin, the core's dependencies, and nothing else."""
    folder = tmp_path_factory.mktemp("bare")
    plugin = shutil.copytree(ROOT / "examples/trainhooks-stop-at", folder / "plugin", ignore=WITHOUT_CACHES)
    run_python("-m", "build", "--no-isolation", "--outdir", folder / "dist", source)  # by way of the sdist
    run_python("-m", "build", "--no-isolation", "--outdir", folder / "dist", "--wheel", plugin)
    venv.create(folder / "env")
    (site,) = folder.glob("env/lib/*/site-packages")
    for name in ("filelock", "pluggy", "structlog"):
        for file in importlib.metadata.files(name):
            if file.suffix != ".pyc":
                (site / file).parent.mkdir(parents=True, exist_ok=True)
                shutil.copy(file.locate(), site / file)
    python = folder / "env/bin/python"
    run_python(*PIP, "--python", python, "install", *OFFLINE, *folder.glob("dist/*.whl"), env=outside())
    assert (site / "trainhooks/py.typed").exists()
    assert {path.name for path in site.iterdir()}.isdisjoint({"hooks", "plugins", "adapters", "cli"})
    return python


def outside(*paths, **variables):
    """The environment without the checkout on the path. The network guard stays."""
    return {
        **os.environ,
        "PYTHONPATH": os.pathsep.join(map(str, [*paths, ROOT / "tests/support/guard"])),
        **variables,
    }


def test_with_no_extras_the_readmes_loop_runs(bare_python, tmp_path):
    done = run_python("-c", README[0], python=bare_python, cwd=tmp_path, env=outside())
    assert "run stopped reason='target reached' iteration=6" in done.stderr


@pytest.mark.parametrize(
    ("code", "extra"),
    [
        ("trainhooks.Hooks(['comet'])", "comet"),
        ("trainhooks.Hooks(['huggingface'])", "huggingface"),
        ("import trainhooks.adapters.ignite", "ignite"),
        ("import trainhooks.adapters.transformers", "transformers"),
    ],
)
def test_a_missing_extra_names_the_install_command(code, extra, bare_python, tmp_path):
    done = run_python(
        "-c", f"import trainhooks; {code}", python=bare_python, cwd=tmp_path, env=outside(), status=1
    )
    assert f'pip install "trainhooks[{extra}]"' in done.stderr


@pytest.mark.parametrize(
    ("hooks", "variables", "last_epoch"),
    [
        ("Hooks()", {}, 200),
        ("Hooks(['stop-at'])", {}, 99),
        ("Hooks.from_toml('hooks.toml')", {}, 50),
        ("Hooks()", {"TRAINHOOKS_PLUGINS": "stop-at"}, 99),
    ],
)
def test_the_example_plugin_is_turned_on_by_name_toml_and_environment(
    hooks, variables, last_epoch, bare_python, tmp_path
):
    (tmp_path / "hooks.toml").write_text('plugins = ["stop-at"]\noptions.stop-at.target = 0.5')
    script = f"""
from trainhooks import Hooks
with {hooks}.loop() as loop:
    for epoch in loop.epochs(200):
        loop.log_metrics({{"accuracy": epoch / 100}}, "val")
print(epoch)
"""
    assert (
        int(run_python("-c", script, python=bare_python, cwd=tmp_path, env=outside(**variables)).stdout)
        == last_epoch
    )


def test_the_example_plugins_own_tests_pass_without_torch(bare_python, tmp_path):
    script = """
import runpy, sys
tests = [test for name, test in runpy.run_path(sys.argv[1]).items() if name.startswith("test_")]
print(len([test() for test in tests]))
"""
    tests = ROOT / "examples/trainhooks-stop-at/tests/test_stop_at.py"
    assert run_python("-c", script, tests, python=bare_python, cwd=tmp_path, env=outside()).stdout == "2\n"


@pytest.mark.parametrize("origin", ["git", "wheel"])
def test_with_extras_the_whole_readme_runs(origin, source, bare_python, tmp_path):
    package = (
        f"git+{source.as_uri()}"
        if origin == "git"
        else next(bare_python.parents[2].glob("dist/trainhooks-*.whl"))
    )
    run_python(*PIP, "install", *OFFLINE, "--no-deps", "--target", tmp_path / "site", package)
    script = "\n".join([*README, "import trainhooks; print(trainhooks.__file__)"])
    done = run_python("-c", script, cwd=tmp_path, env=outside(tmp_path / "site"))
    assert done.stdout.startswith(str(tmp_path / "site"))
    assert "run completed iteration=200" in done.stderr
    assert len(list(tmp_path.glob("runs/*.zip"))) == 1


def test_the_run_command_works_from_the_wheel(bare_python, tmp_path):
    wheel = next(bare_python.parents[2].glob("dist/trainhooks-*.whl"))
    run_python(*PIP, "install", *OFFLINE, "--no-deps", "--target", tmp_path / "site", wheel)
    script = "import toy, trainhooks; toy.Trainer().fit(); print(trainhooks.__file__)"
    command = ["run", "-p", "journal", "--checkpoints", "saved", "--", sys.executable, "-c", script]
    environment = outside(tmp_path / "site", ROOT / "tests/unedited/toy")
    done = run_python(tmp_path / "site/bin/trainhooks", *command, cwd=tmp_path, env=environment)
    assert done.stdout.startswith(str(tmp_path / "site"))
    assert len(list(tmp_path.glob("journals/*.jsonl"))) == 1
    assert (tmp_path / "saved/fit-1/save-2/contents.json").exists()


def test_importing_the_core_loads_no_heavy_package(tmp_path):
    script = """
import sys
before = set(sys.modules)
import trainhooks, trainhooks.testing
print(*sorted({name.partition(".")[0] for name in set(sys.modules) - before} - sys.stdlib_module_names))
"""
    assert run_python("-c", script, cwd=tmp_path).stdout.split() == ["pluggy", "trainhooks"]
