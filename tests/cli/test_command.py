import json
import sys
from importlib.metadata import version
from pathlib import Path

import pytest

from tests.support.processes import run_python
from tests.support.tracking import VERSION_1, recorded, train
from trainhooks import Hooks, hookimpl
from trainhooks.plugins.journal import Journal

EVIL = "\x1b[2J\x1b]0;title\x07\u202e\nfake"


def test_help_and_version(command):
    assert all(name in command("--help").output for name in ("plugins", "show", "plot", "replay"))
    assert version("trainhooks") in command("--version").output


@pytest.mark.slow
def test_without_click_the_install_command_is_named():
    script = (
        "import sys, importlib.util, trainhooks.cli; find = importlib.util.find_spec\n"
        "importlib.util.find_spec = lambda name: None if name == 'click' else find(name)\n"
        "trainhooks.cli.main()"
    )
    output = run_python("-c", script, status=1).stderr
    assert 'pip install "trainhooks[cli]"' in output
    assert "Traceback" not in output


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        (["show", "nowhere.jsonl"], 2, "does not exist"),
        (["show", "."], 2, "no .jsonl file"),
        (["show", __file__], 1, "line 1"),
        (["plot", VERSION_1, "-o", "a.jsonl"], 2, "must end in"),
        (["plot", VERSION_1, "-m", "acuracy"], 2, "Did you mean 'val/accuracy'"),
        (["replay", VERSION_1], 2, "--plugin"),
        (["replay", VERSION_1, "-p", "jurnal"], 1, "Did you mean 'journal'"),
        (["replay", VERSION_1, "-p", "nowhere:Plugin"], 1, "cannot be imported"),
        (["replay", VERSION_1, "-p", "journal", "-o", "directry=a"], 1, "Did you mean 'directory'"),
        (["replay", VERSION_1, "-p", "journal", "-o", "directory"], 2, "KEY=VALUE"),
        (["replay", VERSION_1, "-p", "journal", "-p", "gc", "-o", "every=2"], 2, "which plugin"),
        (["replay", VERSION_1, "-p", "gc", "-o", "every=often"], 1, "whole number"),
        (["replay", VERSION_1, "-p", "tensorboard", "--resume"], 1, "without --resume"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_mistake_gets_a_message_and_an_exit_code(command, arguments, status, message):
    assert message in command(*arguments, status=status).stderr


@pytest.fixture
def third_party(tmp_path, monkeypatch):
    modules = {
        "good": "import trainhooks\nprint('hello')\nclass Plugin:\n 'Is good.'\n"
        " def __init__(self, *, url, every=2, token='swordfish'): pass\n"
        " @trainhooks.hookimpl\n def on_metrics(self): pass",
        "broken": "raise SystemExit('no licence')",
        "heavy": "import trainhooks\nclass Plugin:\n"
        " def __init__(self): trainhooks.require_extra('big', 'nosuch')",
    }
    info = tmp_path / "acme-1.2.dist-info"
    info.mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: acme\nVersion: 1.2\n")
    entries = [f"{name} = acme_{name}:Plugin" for name in modules]
    (info / "entry_points.txt").write_text(
        "\n".join(["[trainhooks.plugins]", *entries, "gc = acme_good:Plugin"])
    )
    for name, source in modules.items():
        (tmp_path / f"acme_{name}.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    yield
    for name in modules:
        sys.modules.pop(f"acme_{name}", None)


@pytest.mark.slow
def test_plugins(command, third_party):
    listed = json.loads(command("plugins", "--json").stdout)
    found = {plugin["name"]: plugin for plugin in listed}
    assert found["good"] == {
        "name": "good",
        "package": "acme",
        "version": "1.2",
        "summary": "Is good.",
        "hooks": ["on_metrics"],
        "options": {
            "url": {"required": True, "default": None},
            "every": {"required": False, "default": 2},
            "token": {"required": False, "default": "***"},
        },
        "missing_extra": None,
        "error": None,
    }
    assert found["broken"]["error"] == "SystemExit: no licence"
    assert found["heavy"]["missing_extra"] == "big"
    assert ["claims this name" in plugin["error"] for plugin in listed if plugin["name"] == "gc"] == [
        True
    ] * 2
    assert (found["comet"]["error"], len(found["comet"]["hooks"])) == (None, 9)
    text = command("plugins").stdout
    assert "url (required), every=2" in text
    assert 'pip install "trainhooks[big]"' in text


def test_show(command):
    lines = [" ".join(line.split()) for line in command("show", VERSION_1).stdout.splitlines()]
    assert {
        "status failed",
        "error FloatingPointError: loss is NaN",
        "duration 0:01:05",
        "reached iteration 3, epoch 2",
        "model/widths [4, 2]",
        "train/loss 3 (1 not finite) nan @ 3 0.5 @ 2 * 0.75 @ 1",
        "val/accuracy 1 0.875 @ 2 0.875 @ 2 0.875 @ 2 *",
        "flaky 3 3 0.250 on_iteration_end: KeyError: 'x'",
    } <= set(lines)


def test_show_a_folder_as_json(command):
    class Flaky:
        @hookimpl
        def on_epoch_end(self):
            raise KeyError("x")

    train(Hooks(["journal", Flaky()]), batches=2500)
    Path("journals/killed.jsonl").write_bytes(VERSION_1.read_bytes()[:-30])
    Path("journals/killed.jsonl.delivery").write_text(
        '{"version": 1, "plugin": "a", "command": "finish it", "lines": 0, "open_epoch": 0, "done": false}'
    )
    whole, killed = json.loads(command("show", "journals", "--json").stdout)
    assert (whole["status"], whole["plugins"]["Flaky"]["failures"]) == ("completed", 2)
    loss = whole["metrics"][0]
    assert loss["best"] == loss["last"] == {"value": 1 / 5000, "iteration": 5000}
    assert (loss["count"], loss["highest"]) == (5000, {"value": 1.0, "iteration": 1})
    assert (killed["status"], killed["ended"], killed["resume_command"]) == (
        "interrupted",
        False,
        "finish it",
    )


def test_a_journals_text_stays_text(command):
    with pytest.raises(OSError), Hooks([journal := Journal()], params={EVIL: EVIL}).loop() as loop:
        loop.log_metrics({EVIL: 1.0, "\ud800": 2.0}, stage=EVIL)
        loop.run.stop(EVIL)
        raise OSError(EVIL)
    for arguments in (["show"], ["replay", "-p", "log"]):
        output = command(*arguments, journal.path).output
        assert r"\x1b[2J" in output
        assert not any(raw in output for raw in ("\x1b[2J", "\x07", "\u202e", "\nfake"))


@pytest.mark.slow
def test_replay_passes_options(command):
    command("replay", VERSION_1, VERSION_1, "-p", "journal", "-p", "gc", "-o", "journal.directory=2024")
    copies = list(Path("2024").iterdir())
    assert [recorded(path).trace() for path in copies] == [recorded(VERSION_1).trace()] * 2


@pytest.mark.slow
def test_replay_points_to_an_unfinished_delivery_and_resume_checks_it(command):
    Path("a.jsonl").write_bytes(VERSION_1.read_bytes())
    delivery = Path("a.jsonl.delivery")
    saved = {"version": 1, "plugin": "gc", "command": "finish it", "lines": 0, "open_epoch": 0, "done": False}
    delivery.write_text(json.dumps(saved))
    assert "instead: finish it" in command("replay", "a.jsonl", "-p", "gc").stderr
    for change, message in (
        ({}, "relayed to 'gc'"),
        ({"version": 3}, "upgrade"),
        ({"lines": "1"}, "damaged"),
    ):
        delivery.write_text(json.dumps(saved | change))
        assert message in command("replay", "a.jsonl", "-p", "tensorboard", "--resume", status=1).stderr


def test_replay_fails_if_a_plugin_did(command, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    Path("mine_flaky.py").write_text(
        "import trainhooks\nclass Late:\n @trainhooks.hookimpl\n def on_metrics(self): 1 / 0\n"
        "class Early:\n @trainhooks.hookimpl\n def on_run_start(self): raise KeyError('x')"
    )
    assert "failed 4 times" in command("replay", VERSION_1, "-p", "mine_flaky:Late", status=1).stderr
    assert "KeyError: 'x'" in command("replay", VERSION_1, "-p", "mine_flaky:Early", status=1).stderr


@pytest.mark.slow
def test_replay_shows_progress_on_a_terminal(tmp_path):
    spawn = "import pty, sys; pty.spawn([sys.executable, '-m', 'trainhooks.cli', *sys.argv[1:]])"
    output = run_python("-c", spawn, "replay", VERSION_1, "-p", "tensorboard", cwd=tmp_path, input="").stdout
    assert "version-1.jsonl  [####" in output
    assert "delivering to tensorboard  [####" in output
    assert "Replayed 1 journal." in output
