PYTHON ?= python3
VENV ?= .venv
OLDEST_VENV ?= build/venv-oldest
OLD_HF := build/transformers-4
CONSTRAINTS ?= constraints.txt
BIN := $(VENV)/bin
PIP := $(BIN)/pip install --quiet --constraint $(CONSTRAINTS)
TORCH := $(shell grep '^torch==' $(CONSTRAINTS))
TORCH_CPU_INDEX ?= https://download.pytorch.org/whl/cpu
ROCM ?= rocm7.2
NULL_TORCH ?= newest
RANKS ?= 1
ON_NULL_GPU := $(BIN)/python -m tests.null_gpu.launch $(NULL_TORCH)
WORKERS := --numprocesses auto --maxprocesses 4 --dist worksteal
HAS_GPU := $(BIN)/python -c 'import sys, torch; sys.exit(not torch.cuda.is_available())'

.PHONY: install torch run test test-all test-oldest test-null-gpu simulate coverage gpu-check lint bench docs

install: $(VENV)/.installed

# Linux's default torch is a CUDA build of several GB. With no GPU take the CPU build, and with AMD's the ROCm one.
torch:
	test -x $(BIN)/pip || $(PYTHON) -m venv $(VENV)
	if [ "$$(uname)" = Linux ] && ! nvidia-smi -L >/dev/null 2>&1 && [ ! -e /dev/kfd ]; then \
		$(PIP) '$(TORCH)+cpu' 2>/dev/null || $(PIP) '$(TORCH)+cpu' --extra-index-url '$(TORCH_CPU_INDEX)' \
			|| echo 'The CPU build of $(TORCH) is out of reach, so its CUDA build takes its place.'; \
	elif [ -e /dev/kfd ] && ! nvidia-smi -L >/dev/null 2>&1; then \
		$(PIP) '$(TORCH)+$(ROCM)' --extra-index-url '$(dir $(TORCH_CPU_INDEX))$(ROCM)'; \
	fi

$(VENV)/.installed: pyproject.toml $(CONSTRAINTS)
	$(MAKE) torch
	$(PIP) --editable .
	touch $@

# The tests start many interpreters, which under PYTHONDONTWRITEBYTECODE would each compile the package.
$(VENV)/.developing: $(VENV)/.installed
	$(PIP) --editable '.[dev,tasks,gguf,s3]'
	$(BIN)/python -m compileall -q pretrain
	touch $@

$(VENV)/.racing: $(VENV)/.installed
	$(PIP) --editable '.[bench]'
	touch $@

run: install
	$(BIN)/pretrain train +experiment=tiny run.dir=runs/demo
	$(BIN)/pretrain generate runs/demo --prompt 'Return the' --seed 1

test: $(VENV)/.developing
	$(BIN)/pytest $(WORKERS) -m 'not slow'

test-all: $(VENV)/.developing
	$(BIN)/pytest $(WORKERS)

# The oldest transformers in which an export must load.
$(OLD_HF): | $(VENV)/.installed
	$(BIN)/pip install --quiet --no-deps --target $@ huggingface_hub==0.36.2 tokenizers==0.21.4 transformers==4.53.3

# What Dynamo can trace differs most between releases, so the slow tests that only trace run too.
# The packages that hardly touch torch are left out.
WITHOUT_TORCH ?= compose config data manual preflight report run sharding
test-oldest: $(OLD_HF)
	PYTEST_ADDOPTS='$(WITHOUT_TORCH:%=--ignore=tests/%)' TRANSFORMERS4=$(abspath $(OLD_HF)) \
		$(MAKE) test VENV=$(OLDEST_VENV) CONSTRAINTS=constraints-oldest.txt
	$(OLDEST_VENV)/bin/pytest $(WORKERS) tests/engine tests/kernels/test_fp8.py tests/kernels/test_ops.py \
		-k 'aot_eager or a_block_compiles or as_one_graph'

# The GPU path with no GPU: see docs/gpu.md. NULL_TORCH is oldest, newest or a version.
test-null-gpu: $(VENV)/.developing
	$(ON_NULL_GPU) -m pytest $(WORKERS) tests/null_gpu

# make simulate RANKS=16 ARGS='model=llama3_8b train.global_batch=16'
simulate: install
	@$(ON_NULL_GPU) -m tests.null_gpu.simulate --ranks $(RANKS) $(ARGS)

# Lists the lines that neither the CPU's tests nor the null GPU's execute, and fails if they exceed 2%.
coverage: $(VENV)/.developing
	rm -rf build/coverage
	$(BIN)/python -m coverage run -m pytest $(WORKERS) -m 'not gpu'
	$(ON_NULL_GPU) -m coverage run -m pytest $(WORKERS) tests/null_gpu
	$(BIN)/coverage combine --quiet
	$(BIN)/coverage report

# The race needs the peer. If that cannot be installed, the other parts still run.
gpu-check: $(VENV)/.developing
	if $(HAS_GPU); then $(MAKE) $(VENV)/.racing || true; fi
	$(BIN)/python -m tests.gpu.report $(ARGS)

lint: $(VENV)/.developing
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: install
	if $(HAS_GPU); then $(MAKE) $(VENV)/.racing; fi
	if $(HAS_GPU); then $(BIN)/python -m benchmarks.gpu; else $(BIN)/python -m benchmarks.speed; fi

docs: install
	$(BIN)/python -m pretrain.config.reference > docs/config.md
	$(BIN)/python -m pretrain.compose.preset_list > docs/presets.md
