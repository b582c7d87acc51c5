PYTHON ?= python3
BIN := .venv/bin

# The CUDA extra must fit PyTorch's build, if .venv has a CUDA one.
TORCH_CUDA := $(shell [ -x $(BIN)/python ] && $(BIN)/python -P src/fuseplan/extras.py)
# Or else it fits the NVIDIA driver, and is empty if there is none. CUDA 13 needs driver 580.
DRIVER := $(shell nvidia-smi --query-gpu=driver_version --format=csv,noheader 2>/dev/null \
	| sed -n '1s/^\([0-9][0-9]*\)\..*/\1/p')
CUDA := $(if $(DRIVER),$(or $(TORCH_CUDA),$(shell [ $(DRIVER) -ge 580 ] && echo cu13 || echo cu12)))
# The tests install PyTorch, whose default build is for CUDA 13. They compile the CUDA kernels even
# with no GPU, wherever NVRTC exists, and they check our constants against cuDNN's header.
TEST_CUDA := $(or $(TORCH_CUDA),$(if $(filter Linux,$(shell uname -s)),cu13))

# The tests install no bytecode, and start many processes that would each compile PyTorch again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test lint

demo: .venv/installed
	$(BIN)/fuseplan conv -input 8,64,128,128 -filter 32,64,3,3 -bias 1,32,1,1 \
		-data_type 1 -data_format 1 -graph_index 4 -engine_index 2

test: lint
	$(BIN)/pytest -n auto --maxprocesses 12

lint: .venv/installed-for-tests
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/installed: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable '.$(CUDA:%=[%])'
	touch $@

# The tests import a small part of what they install, so compiling it all would waste minutes.
.venv/installed-for-tests: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --no-compile --editable '.[$(TEST_CUDA:%=vendors-%,)test]'
	touch $@
