"""The code in the manual runs, and its links lead somewhere."""

import re
from pathlib import Path

import pytest

from tests.support.processes import run_forked, run_python

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]


def code_blocks(page, language="python"):
    return re.findall(rf"^```{language}\n(.*?)^```$", page.read_text(), re.DOTALL | re.MULTILINE)


@pytest.mark.slow
@pytest.mark.parametrize("page", [page for page in PAGES if code_blocks(page)], ids=lambda page: page.name)
def test_a_pages_code_runs(page, tmp_path):
    (tmp_path / "page.py").write_text("\n".join(code_blocks(page)))
    assert "plugin failed" not in run_forked("page.py", cwd=tmp_path).stderr


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_pages_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", text).lower().replace(" ", "-") for text in headings]


def test_the_contents_lead_to_every_page():
    contents = ROOT / "docs/index.md"
    paths = [str(page.relative_to(contents.parent)) for page in PAGES[1:] if page != contents]
    assert [path for path in paths if f"({path}" not in contents.read_text()] == []


@pytest.mark.parametrize(
    ("page", "examples"),
    [
        ("README.md", "two_frameworks.py"),
        ("docs/recipes/slurm.md", "slurm/*.*"),
        ("docs/recipes/pretraining.md", "pretrain.py"),
        ("docs/recipes/ray-train.md", "ray_train.py"),
    ],
)
def test_a_page_quotes_its_example_as_it_is(page, examples):
    source = "".join(path.read_text() for path in ROOT.glob(f"examples/{examples}"))
    quoted = "".join(code_blocks(ROOT / page, "py") + code_blocks(ROOT / page, "bash")).splitlines()
    assert quoted
    assert [line for line in quoted if line.strip() not in source] == []


@pytest.mark.slow
def test_the_readme_shows_the_real_output(tmp_path):
    printed = run_forked(ROOT / "examples/two_frameworks.py", cwd=tmp_path).stdout
    assert [printed] == code_blocks(PAGES[0], "text")


@pytest.mark.slow
def test_the_site_builds_with_no_broken_link_and_has_the_docstrings(tmp_path):
    run_python("-m", "mkdocs", "build", "--site-dir", tmp_path, cwd=ROOT)
    reference = (tmp_path / "api.html").read_text()
    names = ["Hooks.loop", "read_history", "streams.mix", "plugins.ema.EMA", "adapters.lightning.HooksLogger"]
    assert [name for name in names if f'id="trainhooks.{name}"' not in reference] == []
    assert "on_gradients" in reference


def test_no_page_holds_a_merge_conflict():
    assert [page.name for page in [*PAGES, ROOT / "CHANGELOG.md"] if "\n<<<<<<<" in page.read_text()] == []
