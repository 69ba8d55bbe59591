PYTHON ?= python3
VENV ?= .venv
# The torch that the tests and figures were made with. Any release from 2.10 on can be named instead.
TORCH ?= torch==2.13.0

RUN := $(VENV)/bin/python

.PHONY: demo test lint bench accuracy setup

demo: setup
	$(RUN) -m bench.demo

test: setup
	$(RUN) -m pytest -n auto --maxprocesses 4 --dist worksteal

lint: setup
	$(RUN) -m ruff check .
	$(RUN) -m ruff format --check .
	$(RUN) -m mypy

bench: setup
	$(RUN) -m pip install --quiet --disable-pip-version-check --editable '.[bench]'
	$(RUN) -m bench.attention
	$(RUN) -m bench.linear

accuracy: setup
	$(RUN) -m bench.accuracy

# torch may bring a Triton of its own. The doctor makes fbtriton the one that is left.
setup: $(VENV)/.installed
	@$(RUN) -m tritonark doctor --fix

$(VENV)/.installed: pyproject.toml
	@$(PYTHON) tritonark/_toolchain.py
	$(PYTHON) -m venv $(VENV)
	$(RUN) -m pip install --quiet --disable-pip-version-check '$(TORCH)'
	$(RUN) -m pip install --quiet --disable-pip-version-check --editable '.[dev]'
	@touch $@
