PYTHON ?= python3
TOX = .tox/bootstrap/bin/tox
RUN = $(TOX) exec -qq -e full --
ALL = full,py312,py313,py314
WITH_NEWER_PYTHONS = PATH="$$($(PYTHON) -m tests.support.interpreters)"

.PHONY: test quick lint demo docs bench lowest install

# Everything: ruff, mypy, import-linter and pytest. The newer Pythons take turns beside the main suite, and
# use the time that it spends waiting. All are installed first, since they share one build folder.
test: lint
	$(WITH_NEWER_PYTHONS) $(TOX) run -q -e $(ALL) --notest
	$(WITH_NEWER_PYTHONS) $(TOX) run-parallel -e $(ALL) --parallel 2 --parallel-live --skip-pkg-install

# `make quick ARGS="-k ignite"`
quick: $(TOX)
	$(TOX) run -q -e full -- -m "not slow" $(ARGS)

lint: install
	$(RUN) ruff check .
	$(RUN) ruff format --check .
	$(RUN) mypy
	$(RUN) python -c "from importlinter.cli import lint_imports_command as main; main()"

demo: install
	$(RUN) python examples/demo.py

# The manual as a site, in build/site.
docs: install
	$(RUN) mkdocs build

# `make bench ARGS="dispatch gc_pause"`
bench: install
	$(RUN) python -m tests.support.gpt2
	$(RUN) python -m benchmarks $(ARGS)

lowest: $(TOX)
	$(TOX) run -q -e lowest

install: $(TOX)
	$(TOX) run -q -e full --notest

$(TOX): constraints.txt
	$(PYTHON) -m venv .tox/bootstrap
	.tox/bootstrap/bin/python -m pip install --quiet --constraint constraints.txt tox
	touch $@
