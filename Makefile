PYTHON ?= python3
TOX = .tox/bootstrap/bin/tox

.PHONY: demo test quick lint bench lowest

# Everything: ruff, mypy, import-linter and pytest.
test: $(TOX)
	$(TOX) run

demo lint lowest: $(TOX)
	$(TOX) run -q -e $@

# `make quick ARGS="-k ignite"`, `make bench ARGS="dispatch gc_pause"`
quick bench: $(TOX)
	$(TOX) run -q -e $@ -- $(ARGS)

$(TOX): constraints.txt
	$(PYTHON) -m venv .tox/bootstrap
	.tox/bootstrap/bin/python -m pip install --quiet --constraint constraints.txt tox
	touch $@
