import argparse
import copy
import dataclasses
import enum
import gc
import math
import weakref
from fractions import Fraction
from pathlib import PurePosixPath
from typing import NamedTuple

import numpy as np
import pytest

from tests.support.optional_torch import needs_torch, torch
from trainhooks import ConfigError, Hooks, get_logger, hookimpl, redact
from trainhooks.testing import Recorder


def delivered(*metrics):
    recorder = Recorder()
    with Hooks([recorder], strict=True).loop() as loop:
        for mapping in metrics:
            loop.log_metrics(mapping)
    return [event.details["metrics"] for event in recorder.events if event.name == "metrics"]


def params_of(params):
    recorder = Recorder()
    with Hooks([recorder], params=params, strict=True).loop():
        pass
    return recorder.events[1].details["params"]


@pytest.mark.parametrize(
    "value",
    [
        2,
        2.0,
        Fraction(2),
        np.float16(2),
        np.float64(2),
        np.int8(2),
        np.array([[2]]),
        *([torch.tensor(2), torch.full((1, 1), 2.0, dtype=torch.bfloat16)] if torch else []),
        *([torch.tensor(2.0, requires_grad=True)] if torch else []),
    ],
    ids=repr,
)
def test_any_one_number_becomes_a_float(value):
    ((number,),) = [metrics.values() for metrics in delivered({"x": value})]
    assert (type(number), number) == (float, 2.0)


@pytest.mark.parametrize(
    "value",
    [
        "0.5",
        b"1",
        np.str_("1"),
        None,
        [1.0],
        1j,
        10**400,
        np.eye(2),
        np.zeros(129),
        ["a", "b"],
        *([torch.eye(2), torch.zeros(0), torch.tensor(1j)] if torch else []),
    ],
    ids=lambda value: repr(value)[:20],
)
def test_anything_else_is_skipped_with_one_warning_that_names_it(value, caplog):
    assert delivered({"odd": value, "fine": 1}, {"odd": value}) == [{"fine": 1.0}]
    assert caplog.text.count("metric skipped metric=odd") == 1


@pytest.mark.parametrize(
    "make", [list, tuple, np.array, lambda values: np.array([values]), *([torch.tensor] if torch else [])]
)
def test_a_short_vector_becomes_a_metric_for_each_place(make):
    assert delivered({"dice": make([0.5, 0.25]), "x": 1}) == [{"dice/0": 0.5, "dice/1": 0.25, "x": 1.0}]


def test_nested_metrics_are_joined_and_the_callers_are_unchanged(caplog):
    metrics = {"f1": {"cat": 0.5, 3: {"x": True}}, "f1/cat": 0.9, "inf": math.inf}
    before = copy.deepcopy(metrics)
    assert delivered(metrics) == [{"f1/cat": 0.5, "f1/3/x": 1.0, "inf": math.inf}]
    assert metrics == before
    assert "two values have this name" in caplog.text
    metrics["again"] = metrics
    assert delivered(metrics) == [{"f1/cat": 0.5, "f1/3/x": 1.0, "inf": math.inf}]


def test_one_plugin_cannot_change_what_the_next_sees():
    class Vandal:
        @hookimpl
        def on_metrics(self, metrics):
            metrics["loss"] = 0.0

    recorder = Recorder()
    hooks = Hooks([Vandal(), recorder])
    with hooks.loop() as loop:
        loop.log_metrics({"loss": 1.0})
    assert recorder.series("loss") == [(0, 1.0)]
    assert "read-only" in hooks.stats()["Vandal"].last_error


@needs_torch
def test_no_tensor_or_batch_is_kept_alive():
    hooks, watched = Hooks([Recorder()]), []
    gc.disable()
    try:
        with hooks.loop() as loop:
            for batch in loop.iterations(torch.ones(2, requires_grad=True) for _ in range(2)):
                loss = batch.sum()
                watched += [weakref.ref(batch), weakref.ref(loss)]
                loop.log_metrics({"loss": loss, "skipped": batch})
            del batch, loss
            assert [reference() for reference in watched] == [None] * 4
    finally:
        gc.enable()


class Remote(torch.Tensor if torch else object):
    """A CPU tensor that claims to be on an accelerator, and counts the reads that would wait for one."""

    is_cpu = False
    reads = 0

    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        cls.reads += function.__name__ in ("item", "tolist", "__float__", "cpu", "numpy")
        return super().__torch_function__(function, types, args, kwargs or {})


@needs_torch
def test_tensors_on_an_accelerator_come_over_in_one_transfer():
    Remote.reads = 0
    half, count = torch.tensor([0.5], dtype=torch.half), torch.tensor(2**40 + 1)
    (metrics,) = delivered({"a": half.as_subclass(Remote), "b": 1.0, "c": {"d": count.as_subclass(Remote)}})
    assert (list(metrics.items()), Remote.reads) == ([("a", 0.5), ("b", 1.0), ("c/d", 2**40 + 1)], 1)


@pytest.mark.skipif(not (torch and torch.cuda.is_available()), reason="needs CUDA")
def test_real_cuda_tensors():
    assert delivered({"a": torch.tensor(0.5).cuda().half(), "b": torch.tensor([3]).cuda()}) == [
        {"a": 0.5, "b": 3.0}
    ]


@pytest.mark.parametrize(("plugins", "reads"), [([Recorder()], 2), (["gc"], 0)])
@needs_torch
def test_metrics_that_nobody_reads_are_not_converted(plugins, reads):
    Remote.reads = 0
    with Hooks(plugins, log_every=5).loop() as loop:
        for _ in loop.iterations(range(12)):
            loop.log_metrics({"loss": torch.ones(()).as_subclass(Remote)})
    assert Remote.reads == reads


class Color(enum.Enum):
    RED = 1


@dataclasses.dataclass
class Optimizer:
    lr: float = 0.1
    betas: tuple = (0.9, np.float32(0.5))


@needs_torch
def test_params_of_any_shape_become_flat_plain_data():
    params = argparse.Namespace(
        optimizer=Optimizer(), data={"path": PurePosixPath("a/b"), "id": "007", "none": None}, color=Color.RED
    )
    params.sizes, params.big, params.type = torch.tensor([1, 2]), np.zeros((100, 100)), torch.half
    assert params_of(params) == {
        "optimizer/lr": 0.1,
        "optimizer/betas": [0.9, 0.5],
        "data/path": "a/b",
        "data/id": "007",
        "data/none": None,
        "color": "RED",
        "sizes": [1, 2],
        "big": "<ndarray of shape (100, 100)>",
        "type": "torch.float16",
    }
    assert params_of(Optimizer())["lr"] == 0.1


def test_params_past_the_limits():
    loop = {"a": 1}
    loop["self"] = loop
    assert "contains itself" in params_of(loop)["self"]
    with pytest.raises(ConfigError, match="more than 100,000 names"):
        Hooks(params=dict.fromkeys(range(100_001)))
    with pytest.raises(ConfigError, match="two params are named 'a/b'"):
        Hooks(params={"a/b": 1, "a": {"b": 2}})


def nested(wrap):
    value = 0
    for _ in range(20):
        value = wrap(value)
    return value


class Unprintable:
    def __str__(self):
        raise RuntimeError


@pytest.mark.parametrize(
    "make",
    [
        lambda: nested(lambda value: [value] * 10),
        lambda: nested(lambda value: dict.fromkeys("abcdefghij", value)),
        lambda: dict.fromkeys(range(200_000), 1),
        lambda: [list(range(1_000))] * 1_000,
        lambda: "x" * 10**7,
        Unprintable,
    ],
)
def test_a_huge_or_unreadable_param_costs_only_itself(make):
    found = params_of({"config": {"lr": 0.1, "odd": make(), "model": {"layers": [1, 2]}}})
    assert (found["config/lr"], found["config/model/layers"]) == (0.1, [1, 2])
    assert any(name.startswith("config/odd") for name in found)
    assert len(found) <= 100_000
    assert len(str(found)) < 10**7


def test_a_value_that_a_hydra_config_leaves_unset_costs_only_itself():
    omegaconf = pytest.importorskip("omegaconf")
    config = {"lr": 0.1, "team": "???", "out": "${nowhere}", "sizes": [1, "???"], "same": "${lr}"}
    assert params_of(omegaconf.OmegaConf.create(config)) == {
        "lr": 0.1,
        "team": "<not readable: MissingMandatoryValue>",
        "out": "<not readable: InterpolationKeyError>",
        "sizes": [1, "<not readable: MissingMandatoryValue>"],
        "same": 0.1,
    }


def test_secrets_in_params_are_masked_and_lookalikes_are_not():
    secrets = dict.fromkeys(
        ["api_key", "apiKey", "COMET_API_KEY", "token", "hf_token", "db.password"], "hunter2"
    )
    harmless = {
        "max_tokens": 5,
        "eos_token": "</s>",
        "tokenizer": "bert",
        "key": "label",
        "use_auth_token": True,
    }
    found = params_of({**secrets, **harmless, "stores": [{"secret": "x"}], "db": "postgres://me:p@ss@db/x"})
    masked = {"stores": [{"secret": "***"}], "db": "postgres://me:***@db/x"}
    assert found == {**dict.fromkeys(secrets, "***"), **harmless, **masked}


def test_log_lines_mask_secrets_and_keep_text_on_one_line(monkeypatch, caplog):
    monkeypatch.setenv("COMET_API_KEY", "key-from-the-environment")
    get_logger("mine").warning(
        "refused", key="key-from-the-environment", name="a\nb\x1b[0m", metrics={"event": 0.5}
    )
    assert (caplog.records[0].name, caplog.messages) == (
        "trainhooks.mine",
        [r"refused key=*** name='a\nb\x1b[0m' event=0.5"],
    )
    assert redact("GET /f?X-Amz-Signature=abc&x=1 hf_" + "a" * 34) == "GET /f?X-Amz-Signature=***&x=1 ***"


class Account(NamedTuple):
    user: str
    api_key: str


class Client:
    def __str__(self):
        return "Client(timeout=300000, api_key='SEKRET12345')"


@pytest.mark.parametrize(
    "params",
    [
        {"credentials": {"key": "SEKRET12345"}},
        {"api_keys": ["SEKRET12345"]},
        {"wandb_token": "SEKRET12345", "openai_key": "SEKRET12345"},
        {"account": Account("me", "SEKRET12345")},
        {"client": Client()},
        {"argv": ["--password=SEKRET12345"], "json": '{"secret": "SEKRET12345"}'},
        {"repo": "https://SEKRET12345@example.invalid/a.git"},
        {"words": ["train.py", "--token", "SEKRET12345"]},
        {"env": {"APPRISE_URLS": "other://SEKRET12345"}},
    ],
    ids=lambda params: next(iter(params)),
)
def test_a_secret_is_masked_wherever_it_hides(params):
    found = str(params_of(params))
    assert "***" in found
    assert "SEKRET" not in found


@pytest.mark.parametrize(
    "text",
    [
        "train.py --token=% --lr 0.1",
        "train.py --verbose --token % --lr 0.1",
        "train.py --wandb-api-key '%' --db.password=\"%\"",
        "train.py --env=HF_TOKEN=% +logger.apiKey=%",
        "Command '['train.py', '--hf_token', '%']' failed",
        "curl -H 'Authorization: Bearer %' -H 'X-Api-Key: %' -u me:% host",
        "{'Authorization': '%'}",
        "authorization: Basic %",
        "urls: slack://% https://hooks.slack.com/services/%",
    ],
)
def test_a_secret_in_a_command_or_a_header_is_masked_and_the_rest_stays(text):
    assert redact(text.replace("%", "SEKRET12345")) == text.replace("%", "***")


@pytest.mark.parametrize(
    "text",
    [
        "--max-tokens 100 --eos-token </s> --tokenizer=bert-base pad_token='<|pad|>'",
        "--use_auth_token --lr 0.1",
        "Unexpected token: something",
    ],
)
def test_what_only_looks_like_a_secret_stays(text):
    assert redact(text) == text


def test_each_notification_url_of_the_environment_is_masked(monkeypatch):
    monkeypatch.setenv("APPRISE_URLS", "one://127.0.0.1/SEKRET, two://SEKRET")
    assert redact("cannot reach two://SEKRET") == "cannot reach ***"
