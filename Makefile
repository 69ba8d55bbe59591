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

# vLLM's Python, for the plug-in's test, with only what importing its layers takes. It would replace torch.
VLLM := $(if $(filter x86_64,$(shell uname -m)),$(VENV)/vllm)
VLLM_ALONE := vllm==0.36.0 xgrammar apache-tvm-ffi oss-harmony tiktoken llguidance
VLLM_NEEDS := aiohttp cachetools cbor2 cloudpickle einops msgspec prometheus_client pybase64 pyzmq sentencepiece uvloop

# Most installed modules are never imported. Python compiles the others once, for all the tests' processes.
unexport PYTHONDONTWRITEBYTECODE
PIP := $(RUN) -m pip install --disable-pip-version-check --no-compile
PYTEST := $(RUN) -m pytest -n auto --maxprocesses 4 --dist worksteal
QUICK := $(addprefix tests/,attention linear moe nn plans weights common released kernels/gpu/test_host.py)

.PHONY: demo quick test lint bench accuracy xpu-report sweep setup

demo: $(VENV)/.demo
	$(RUN) -m bench.demo

quick: setup
	$(PYTEST) $(QUICK) --ignore tests/attention/test_real_model.py

test: setup $(TRITONS) $(VLLM)
	$(PYTEST)

lint: setup
	$(RUN) -m ruff check .
	$(RUN) -m ruff format --check .
	$(VENV)/bin/lint-imports --no-cache
	$(RUN) -m mypy

bench: $(VENV)/.bench
	$(RUN) -m bench

accuracy: $(VENV)/.demo
	$(RUN) -m bench.accuracy

xpu-report: setup $(VENV)/tritons/xpu
	PYTHONPATH=$(VENV)/tritons/xpu TRITON_DISABLE_LINE_INFO=1 $(RUN) -m tests.kernels.gpu.offline bmg --all $(if $(DUMP),--dump '$(DUMP)')

sweep: setup
	$(RUN) -m tests.models.sweep

setup: $(VENV)/.dev

$(VENV)/tritons/%: | $(VENV)/.torch
	$(PIP) --quiet --no-deps --target $@ '$(TRITON_$*)'

$(VENV)/vllm: | $(VENV)/.torch
	$(PIP) --quiet --target $@.part $(VLLM_NEEDS)
	$(PIP) --quiet --no-deps --target $@.part $(VLLM_ALONE)
	mv $@.part $@

$(VENV)/.torch:
	@$(PYTHON) tritonark/backends/_toolchain.py
	@echo "== Making $(VENV) and installing $(TORCH). This happens once."
	$(PYTHON) -m venv $(VENV)
	$(PIP) '$(TORCH)'
	@touch $@

# Each installs the extra of its name. torch may bring a Triton of its own, so the doctor leaves only fbtriton.
$(VENV)/.demo $(VENV)/.bench $(VENV)/.dev: $(VENV)/.%: pyproject.toml | $(VENV)/.torch
	@echo "== Installing tritonark[cpu,$*]."
	$(PIP) --editable '.[cpu,$*]'
	$(RUN) -m tritonark doctor --fix --no-parity
	@touch $@
