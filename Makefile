PYTHON ?= python3
VENV ?= .venv
# The torch that the tests and figures were made with. Any release from 2.10 on can be named instead.
TORCH ?= torch==2.13.0

RUN := $(VENV)/bin/python

# Other Triton builds, which compile and interpret the GPU kernels without a GPU. Intel's has x86-64 wheels only.
TRITONS := $(addprefix $(VENV)/tritons/,oldest newest $(if $(filter x86_64,$(shell uname -m)),xpu))
TRITON_oldest := triton==3.6.0
TRITON_newest := triton==3.9.0
TRITON_xpu := triton-xpu==3.3.0b1

.PHONY: demo test lint bench accuracy xpu-report setup

demo: setup
	$(RUN) -m bench.demo

test: setup $(TRITONS)
	$(RUN) -m pytest -n auto --maxprocesses 4 --dist worksteal

lint: setup
	$(RUN) -m ruff check .
	$(RUN) -m ruff format --check .
	$(RUN) -m mypy

bench: setup
	$(RUN) -m pip install --quiet --disable-pip-version-check --editable '.[bench]'
	$(RUN) -m bench

accuracy: setup
	$(RUN) -m bench.accuracy

xpu-report: setup $(VENV)/tritons/xpu
	PYTHONPATH=$(VENV)/tritons/xpu TRITON_DISABLE_LINE_INFO=1 $(RUN) -m tests.kernels.gpu.offline bmg --all

$(VENV)/tritons/%: | $(VENV)/.installed
	$(RUN) -m pip install --quiet --disable-pip-version-check --no-deps --no-compile --target $@ '$(TRITON_$*)'

# torch may bring a Triton of its own. The doctor makes fbtriton the one that is left.
setup: $(VENV)/.installed
	@$(RUN) -m tritonark doctor --fix --no-parity

$(VENV)/.installed: pyproject.toml
	@$(PYTHON) tritonark/backends/_toolchain.py
	$(PYTHON) -m venv $(VENV)
	$(RUN) -m pip install --quiet --disable-pip-version-check '$(TORCH)'
	$(RUN) -m pip install --quiet --disable-pip-version-check --editable '.[dev]'
	@touch $@
