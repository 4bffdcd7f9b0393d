PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints.txt
export PATH := $(CURDIR)/$(BIN):$(PATH)

.PHONY: demo docs test-quick test test-all test-gpu lint bench

# On the CPU, so that it also runs on a machine with one GPU.
demo: .venv/demo-installed
	CUDA_VISIBLE_DEVICES= $(BIN)/accelerate launch --config_file configs/fsdp.yaml examples/digits.py

# One path through each layer, on one process and on two ranks of FSDP.
QUICK := test_imports.py released engine/test_dispatch.py engine/test_events.py engine/test_priorities.py shards \
	supervised/test_exact_updates.py supervised/test_guards.py metrics/test_metrics.py logs/test_logged_tensors.py \
	checkpoint/test_resume.py checkpoint/test_checkpoint_format.py
test-quick: .venv/dev-installed
	$(BIN)/pytest -q -n 2 --dist loadgroup -m "not slow" --layout cpu-1 --layout fsdp-2 $(QUICK:%=tests/%)

# The cases of one layout share a launch, so they stay on one worker.
test: .venv/dev-installed
	$(BIN)/pytest -q -n 2 --dist loadgroup -m "not slow"

test-all: .venv/dev-installed
	$(BIN)/pytest -q -n 2 --dist loadgroup

# ONLY picks runs by a word of their name.
test-gpu: .venv/dev-installed
	$(BIN)/python -m tests.gpu $(if $(MINUTES),--minutes $(MINUTES)) $(ONLY)

lint: .venv/dev-installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: .venv/dev-installed
	NO_MKDOCS_2_WARNING=1 $(BIN)/mkdocs build --strict

DEVICE ?= cpu
bench: .venv/dev-installed
	$(BIN)/python -m benchmarks --device $(DEVICE) $(ONLY)

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/demo-installed: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) --editable . scikit-learn
	touch $@

.venv/dev-installed: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) --editable ".[dev]"
	@# Kept off the path: beside a CPU build of torch, PyPI's torchvision breaks the import of Transformers. timm needs it.
	$(INSTALL) --no-deps --upgrade --target .venv/vision torchvision timm
	touch $@
