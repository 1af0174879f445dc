from pathlib import Path

import pytest

from trainhooks import ConfigError, Hooks

VERSION_1 = (Path(__file__).parent / "config-v1.toml").read_text(encoding="utf-8")


def load(folder, content, name="hooks.toml"):
    (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return Hooks.from_toml(folder / name)


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_version_1_file_loads_however_it_was_saved(tmp_path, encoding, newline):
    hooks = load(tmp_path, VERSION_1.replace("\n", newline).encode(encoding))
    assert repr(hooks) == "Hooks(['gc', 'early-stop'])"
    assert (hooks._log_every, hooks._sync_every, hooks._strict) == (10, 50, True)
    assert hooks._params == {"lr": 0.001, "model/name": "café 007"}
    assert hooks.plugin("early-stop").state_dict()["watched"] == ["val", "accuracy", "max"]


def test_pyproject_has_its_own_table(tmp_path):
    text = '[project]\nname = "x"\n[tool.trainhooks]\nplugins = ["gc"]\noptions.gc.every = 3'
    assert load(tmp_path, text, "pyproject.toml").plugin("gc")._every == 3
    with pytest.raises(ConfigError, match=r"no \[tool.trainhooks\] table"):
        load(tmp_path, '[project]\nname = "x"', "pyproject.toml")


def test_options_wait_for_a_plugin_that_the_environment_turns_on(tmp_path, monkeypatch):
    assert repr(load(tmp_path, "options.gc.every = 3")) == "Hooks([])"
    monkeypatch.setenv("TRAINHOOKS_PLUGINS", "gc")
    assert load(tmp_path, "options.gc.every = 3").plugin("gc")._every == 3


GC = 'plugins = ["gc"]\n[options.gc]\n'


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('plugin = ["gc"]', "unknown key 'plugin'. Did you mean 'plugins'"),
        ('plugins = "gc"', "'plugins' must be a list"),
        ("[plugins.gc]\nevery = 1", r"options go in \[options.gc\]"),
        ('plugins = ["gc"]\n[gc]\nevery = 1', r"Write \[options.gc\]"),
        ('log_every = "10"', "'log_every' must be a whole number"),
        ('strict = "false"', "'strict' must be true or false"),
        ("params = 3", "'params' must be a table"),
        ("version = 2", "upgrade trainhooks"),
        ("[options.gx]", r"\[options.gx\] names no installed plugin"),
        (GC + "evry = 2", "no option 'evry'. Did you mean 'every'"),
        (GC + 'freeze = "false"', "'gc': 'freeze' must be true or false, not 'false'"),
        (GC + "every = 2.5", "'gc': 'every' must be a whole number.*, not 2.5"),
        (GC + 'trigger = "step"', "'trigger' must be one of epoch.*not 'step'"),
        ('plugins = ["gc"', "not valid TOML"),
        ('\nparams.name = "café"'.encode("cp1252"), "line 2 is not UTF-8"),
        ("a = " + "[" * 5000 + "]" * 5000, "nested too deeply"),
        ("#" * 2**21, "larger than 1 MiB"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_mistake_names_the_file_and_the_key(tmp_path, content, message):
    with pytest.raises(ConfigError, match=rf"hooks\.toml: .*{message}"):
        load(tmp_path, content)


def test_a_missing_file_and_a_missing_option(tmp_path, install):
    with pytest.raises(ConfigError, match=r"absent\.toml: cannot be read"):
        Hooks.from_toml(tmp_path / "absent.toml")
    install("needy_package", "class Plugin:\n    def __init__(self, url): ...", {"needy": "Plugin"})
    with pytest.raises(ConfigError, match="needs the option 'url'"):
        load(tmp_path, 'plugins = ["needy"]')


def test_code_adds_plugins_and_params_to_the_files(tmp_path):
    (tmp_path / "hooks.toml").write_text(VERSION_1, encoding="utf-8")
    hooks = Hooks.from_toml(tmp_path / "hooks.toml", plugins=["log"], params={"model": {"name": "other"}})
    assert repr(hooks) == "Hooks(['gc', 'early-stop', 'log'])"
    assert hooks._params == {"lr": 0.001, "model/name": "other"}


def test_a_file_that_turns_nothing_on_is_reported(tmp_path, caplog):
    load(tmp_path, '[params]\nplugins = ["gc"]')
    assert "no plugin is active" in caplog.text


def test_options_may_be_given_in_code_and_the_environment_may_be_ignored(monkeypatch):
    monkeypatch.setenv("TRAINHOOKS_PLUGINS", "log")
    hooks = Hooks(["gc"], options={"gc": {"every": 3}}, environment=False)
    assert (repr(hooks), hooks.plugin("gc")._every) == ("Hooks(['gc'])", 3)
    with pytest.raises(ConfigError, match="by plugin name"):
        Hooks(["gc"], options={"every": 3})
