PYTHON ?= python3
# TORCH=2.11.0 runs any target on that torch, in an environment of its own. PYTHON says which Python makes it.
VENV := $(if $(TORCH),build/torch-$(TORCH),.venv)
BIN := $(VENV)/bin
ifndef WHEELS
export PATH := $(CURDIR)/$(BIN):$(PATH)
endif
# Without its bytecode, every rank of every launch would compile torch anew.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo docs test-quick test-sim test test-all test-matrix test-gpu lint bench

# On the CPU, so that it also runs on a machine with one GPU.
demo: $(VENV)/demo-installed
	CUDA_VISIBLE_DEVICES= $(BIN)/accelerate launch --config_file configs/fsdp.yaml examples/digits.py

# The cases of one layout share a launch, so they stay on one worker. ARGS goes to pytest.
# PART=2/6 runs the second of six parts.
PYTEST := $(BIN)/pytest -q -n 2 --dist loadgroup $(PART:%=--part %) $(ARGS)

test-quick: $(VENV)/dev-installed
	$(PYTEST) --suite quick -m contract

test-sim: $(VENV)/dev-installed
	$(PYTEST) --suite all -m "contract and sim"

test: $(VENV)/dev-installed
	$(PYTEST) --suite quick

test-all: $(VENV)/dev-installed
	$(PYTEST) --suite all

test-matrix: $(VENV)/dev-installed
	$(PYTEST) --suite matrix

# PART picks parts, and ONLY runs by a word of their name. LOGS is a folder for the output.
GPU_TESTS := -m tests.gpu $(PART:%=--part %) $(if $(MINUTES),--minutes $(MINUTES)) $(if $(LOGS),--logs "$(LOGS)") $(ARGS) $(ONLY)
ifdef WHEELS
# With no network and no virtual environment: the image's own Python, and the wheels of what it lacks.
SITE := $(CURDIR)/build/gpu-site
test-gpu:
	$(if $(TORCH),$(error WHEELS uses the machine's own torch. Leave out TORCH))
	@set -- "$(WHEELS)"/*.whl; test -f "$$1" || { echo "WHEELS must be a folder with a wheel, but $(WHEELS) has none."; exit 2; }
	rm -rf "$(SITE)"
	$(PYTHON) -m pip install --quiet --no-index --no-deps --no-compile --target "$(SITE)" "$(WHEELS)"/*.whl
	PYTHONPATH="$(SITE)$${PYTHONPATH:+:$$PYTHONPATH}" $(PYTHON) $(GPU_TESTS)
else
test-gpu: $(VENV)/dev-installed
	$(BIN)/python $(GPU_TESTS)
endif

lint: $(VENV)/dev-installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: $(VENV)/dev-installed
	NO_MKDOCS_2_WARNING=1 $(BIN)/mkdocs build --strict

DEVICE ?= cpu
bench: $(VENV)/dev-installed
	$(BIN)/python -m benchmarks --device $(DEVICE) $(ONLY)

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

# torchvision's minor version is torch's plus 15.
$(VENV)/constraints.txt: constraints.txt | $(BIN)/python
	$(if $(TORCH),awk -v torch=$(TORCH) 'BEGIN { split(torch, v, "."); print "torch==" torch "\ntorchvision==0." v[2] + 15 ".*" } \
		!/^torch(vision)?==/',cat) $< > $@

$(VENV)/demo-installed: pyproject.toml $(VENV)/constraints.txt
	$(BIN)/python -m pip install --quiet --constraint $(VENV)/constraints.txt --editable . scikit-learn
	touch $@

# uv takes seconds where pip takes minutes, and the environments share its files.
INSTALL := $(BIN)/uv pip install --quiet --python $(BIN)/python --constraint $(VENV)/constraints.txt \
	$(PIP_FIND_LINKS:%=--find-links %)
$(VENV)/dev-installed: pyproject.toml $(VENV)/constraints.txt
	$(BIN)/python -m pip install --quiet --constraint $(VENV)/constraints.txt uv
	$(INSTALL) --editable ".[dev]"
	@# Kept off the path: beside a CPU build of torch, PyPI's torchvision breaks the import of Transformers. timm needs it.
	$(INSTALL) --no-deps --target $(VENV)/vision torchvision timm
	touch $@
