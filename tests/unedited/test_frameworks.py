"""Scripts that know nothing of trainhooks, under the real frameworks."""

import json
import re
import signal
from pathlib import Path

import pytest
import torch

from tests.support.processes import run_forked, run_ranks
from tests.support.readers import tensorboard_run
from tests.support.tracking import recorded
from tests.unedited.conftest import HERE
from trainhooks import read_history

pytestmark = pytest.mark.slow

LIGHTNING = "with_lightning.py"
TRANSFORMERS = "with_transformers.py"
SAVING = "--checkpoints saved -p journal"


def plain(script, *arguments, ranks=1):
    """Runs it without the command."""
    command = (HERE / "scripts" / script, *arguments)
    return run_forked(*command) if ranks == 1 else run_ranks(*command, ranks=ranks)[0]


def assert_same_weights(name, other="weights", folds=1):
    for fold in range(folds):
        torch.testing.assert_close(*(torch.load(f"{one}-{fold}.pt") for one in (name, other)), rtol=0, atol=0)


def events(folder):
    """Each run's events, less the params, and the values that tell the time."""
    runs = [recorded(path).trace() for path in sorted(Path(folder).glob("*.jsonl"))]
    timeless = re.compile(r" \w*(runtime|second|time)\w*=\S+|(?<= params).*|version_\d+")
    return [[timeless.sub("", line) for line in run] for run in runs]


def newest_step():
    return max(json.loads(path.read_text())["step"] for path in Path("saved").rglob("contents.json"))


def batches_trained(done):
    return int(done.stdout.split("batches")[-1].split()[0])


@pytest.mark.parametrize(
    "script",
    [
        LIGHTNING,
        f"{LIGHTNING} --package pytorch_lightning",
        "with_lightning_cli.py",
        TRANSFORMERS,
        "with_trl.py",
        "with_ignite.py",
        "with_monai.py",
    ],
)
def test_the_events_are_those_of_an_attach_and_the_weights_those_of_the_script_alone(script, run_script):
    plain(*script.split(), "--out=alone")
    plain(*script.split(), "--out=attached", "--attach", "journal", "grad-norm")
    run_script("-p journal -p grad-norm", *script.split())
    assert_same_weights("alone")
    found = events("journals")
    assert " loss=" in str(found) and "system summary grad_norm=" in str(found)
    assert found == events("attached-journals")


@pytest.mark.parametrize("script", [LIGHTNING, TRANSFORMERS, "with_ignite.py"])
def test_a_script_with_hooks_of_its_own_gets_the_plugins_and_each_event_once(script, run_script):
    plain(script, "--out=attached", "--attach", "journal", "grad-norm")
    run_script("-p grad-norm", script, "--attach", "journal")
    assert events("weights-journals") == events("attached-journals")


@pytest.mark.parametrize(
    ("ranks", "folds", "more"), [(1, 1, []), (2, 1, []), (1, 3, []), (1, 1, ["--attach"])], ids=str
)
@pytest.mark.parametrize("script", [LIGHTNING, TRANSFORMERS])
def test_after_sigterm_and_kill_9_it_ends_like_an_unbroken_run(script, ranks, folds, more, run_script):
    arguments = [script, f"--folds={folds}", *more]
    plain(*arguments, "--out=whole", "--attach", "journal", ranks=ranks)
    Path("hooks.toml").write_text('plugins = ["tensorboard"]\nsync_every = 2')

    def start(*trouble, status=0):
        return run_script(
            "--checkpoints saved -c hooks.toml", *arguments, *trouble, ranks=ranks, status=status
        )

    troubled_fold = folds // 2
    start(f"--trouble=SIGTERM@{32 * troubled_fold + 3}", status=75)
    assert not Path(f"weights-{troubled_fold}.pt").exists(), "code after the fit has run"
    # Of several folds, the next one is killed, which nothing has asked to save.
    start(f"--trouble=SIGKILL@{8 + 28 * troubled_fold}", status=-signal.SIGKILL)
    assert batches_trained(start()) < 32 * (folds - troubled_fold)
    assert_same_weights("whole", folds=folds)
    expected = [job.series("loss") for job in read_history("whole-journals")]
    runs = sorted({path.parent for path in Path().rglob("events.out.*")})
    curves = [
        [(point.step, point.value) for point in tensorboard_run(run).Scalars("train/loss")] for run in runs
    ]
    assert sorted(curves) == sorted(expected)
    assert sorted(path.name for path in Path("saved").glob("fit-*")) == [f"fit-{n + 1}" for n in range(folds)]


@pytest.mark.parametrize("script", [LIGHTNING, TRANSFORMERS])
def test_the_frameworks_early_stopping_goes_on_counting_and_that_fit_trains_no_more(script, run_script):
    assert batches_trained(plain(script, "--patience=2", "--out=whole")) == 24
    run_script(SAVING, script, "--patience=2", "--trouble=SIGTERM@17", status=75)
    run_script(SAVING, script, "--patience=2")
    assert_same_weights("whole")
    assert batches_trained(run_script(SAVING, script, "--patience=2")) == 0
    assert_same_weights("whole")
    fits = [recorded(path) for path in sorted(Path("journals").glob("*-fit-*"))]
    assert [fit.events[-1].details["status"] for fit in fits] == ["stopped"] * 3


@pytest.mark.parametrize("script", [LIGHTNING, TRANSFORMERS])
def test_of_its_own_checkpoint_and_ours_the_later_wins(script, run_script):
    def own_files():
        return {path: path.stat().st_mtime_ns for path in Path("own").rglob("*") if path.is_file()}

    plain(script, "--out=whole")
    run_script(SAVING, script, "--resume=last", "--trouble=SIGTERM@1", status=75)
    ours = newest_step()
    run_script(SAVING, script, "--resume=last", "--trouble=SIGKILL@15", status=-signal.SIGKILL)
    own = (ours + 7) // 2 * 2
    assert own_files()
    assert batches_trained(run_script(SAVING, script, "--resume=last")) == 32 - 2 * own
    assert_same_weights("whole")
    before = own_files()
    assert batches_trained(run_script(SAVING, script, "--resume=last")) == 0
    assert own_files() == before


@pytest.mark.parametrize("strategy", ["ddp", "ddp_spawn"])
def test_ranks_that_lightning_starts_inherit_it(strategy, run_script):
    run_script(SAVING, LIGHTNING, f"--strategy={strategy}", "--trouble=SIGTERM@3", status=75)
    assert not Path("weights-0.pt").exists()
    run_script(SAVING, LIGHTNING, f"--strategy={strategy}")
    (job,) = read_history("journals")
    assert [iteration for iteration, _ in job.series("loss")] == list(range(1, 33))
    assert newest_step() == 16


@pytest.mark.parametrize("way", ["logger", "callback", "configure_callbacks"])
def test_lightnings_other_ways_to_attach_get_the_plugins_and_each_event_once(way, run_script):
    run_script("-p grad-norm --checkpoints saved", "with_lightning_own.py", way)
    (job,) = read_history("journals")
    assert [iteration for iteration, _ in job.series("grad_norm", "system")] == [1, 2, 3]
    (final,) = Path("saved").rglob("save-2/trainer.ckpt")
    assert job.job_id in str(torch.load(final, weights_only=False)["trainhooks"])


def test_lightnings_tuner_is_no_fit(run_script):
    run_script(SAVING, "with_lightning_own.py", "tuner")
    assert [path.name for path in Path("saved").glob("fit-*")] == ["fit-1"]
    assert newest_step() == 3


@pytest.mark.parametrize(
    ("script", "table", "saved"),
    [
        (LIGHTNING, "attach.lightning.save_at_stop = 'stop.ckpt'", "stop.ckpt"),
        (TRANSFORMERS, "attach.transformers.save_at_stop = true", "own/checkpoint-0"),
    ],
)
def test_the_config_gives_the_options_of_attach(script, table, saved, run_script):
    Path("hooks.toml").write_text(table)
    run_script("-c hooks.toml -p time-limit -o seconds=1e-9", script)
    assert Path(saved).exists()


def test_the_tables_of_attach_have_all_of_its_plain_options():
    import dataclasses
    import inspect

    from trainhooks.adapters._unedited import lightning, transformers
    from trainhooks.adapters.lightning import LightningAdapter
    from trainhooks.adapters.transformers import TransformersAdapter

    for table, adapter in [
        (lightning.Lightning, LightningAdapter),
        (transformers.Transformers, TransformersAdapter),
    ]:
        options = list(inspect.signature(adapter.attach).parameters)[2:]
        assert [field.name for field in dataclasses.fields(table)] == options
