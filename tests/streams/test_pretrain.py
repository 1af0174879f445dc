"""examples/pretrain.py, with GPT-2's tokenizer and real process groups."""

import json
from collections import defaultdict

import pytest
import torch

from tests.support.processes import run_forked

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def jobs(tmp_path_factory):
    root = tmp_path_factory.mktemp("pretraining")
    run_forked("-m", "tests.streams.pretraining", root)
    return root


def rows_by_step(folder):
    steps = defaultdict(list)
    for path in folder.glob("rows-*.jsonl"):
        for step, rows in map(json.loads, path.read_text().splitlines()):
            steps[step] += rows
    return {step: sorted(rows) for step, rows in steps.items()}


def test_a_killed_job_resumes_to_the_same_weights(jobs):
    whole, resumed = (torch.load(jobs / name / "checkpoint.pt") for name in ("unbroken", "killed"))
    job_id, run_id, _ = resumed["hooks"]["job"]
    assert run_id != job_id
    assert resumed["hooks"]["step"] == 28
    assert all(torch.equal(weights, resumed["model"][name]) for name, weights in whole["model"].items())


def test_two_ranks_then_one_then_four_see_the_same_rows_in_every_step(jobs):
    whole = rows_by_step(jobs / "unbroken")
    assert [len(rows) for rows in whole.values()] == [8] * 28
    assert rows_by_step(jobs / "moved") == whole


def test_the_first_rank_saves_the_others_bookmarks_from_their_last_agreement(jobs):
    saved = torch.load(jobs / "two-ranks.pt")["hooks"]["plugins"]["huggingface"]["streams"]["default"]
    assert [rows for rows, *_ in saved["shares"]] == [23] * 8
