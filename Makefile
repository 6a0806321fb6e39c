PYTHON ?= python3
WORKERS ?= 2
BIN := .venv/bin
PIP := $(BIN)/python -m pip install --quiet --constraint constraints.txt
UNPACK := $(BIN)/python -m pip install --quiet --upgrade --no-deps --only-binary :all: --ignore-requires-python
CONDA := micromamba create --quiet --yes --channel conda-forge

.PHONY: demo tutorial test lint test-families test-flows test-megatron test-mutations test-te test-training test-stacks \
	test-trainers test-s3 test-gguf test-browser test-mindspore test-oldest test-wheel environments benchmark

# Convert a tiny sample to Megatron at TP 4.
demo: .venv/installed
	$(BIN)/python -m flows.sample model=tiny
	$(BIN)/python -m flows.convert model=tiny target=megatron_tp4 output.overwrite=true

# What docs/tutorial.md needs.
tutorial: .venv/installed-dev .judges/installed

test: .venv/installed-dev
	$(BIN)/python -m pytest --numprocesses $(WORKERS) --dist loadfile

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# Every family at several splits and for each stack, and every key of its config.
test-families: .venv/installed-dev
	$(BIN)/python -m pytest -m families --numprocesses $(WORKERS)

# History, resuming, batches and schedules, as commands against real Prefect servers.
test-flows: .venv/installed-dev
	$(BIN)/python -m pytest -m flows --numprocesses $(WORKERS) --dist loadfile

# Each family and split in megatron-core.
test-megatron: .venv/installed-dev
	$(BIN)/python -m pytest -m megatron --numprocesses $(WORKERS) --dist loadfile

# Seeded damage to headers, configs and shards. test-trainers has the shards that need a trainer.
test-mutations: .venv/installed-dev
	$(BIN)/python -m pytest -m 'mutations and not trainers' --numprocesses $(WORKERS)

# Megatron built from Transformer Engine's classes, in two releases of megatron-core.
test-te: .venv/installed-dev .judges/installed
	$(BIN)/python -m pytest -m te --numprocesses $(WORKERS) --dist loadgroup

# Outputs in Megatron-LM's real training loop and in Megatron-Bridge, on the CPU.
test-training: .venv/installed-dev .judges/installed .judges/megatron-bridge-0.8.0/installed
	$(BIN)/python -m pytest -m training --numprocesses $(WORKERS) --dist loadgroup

# Each stack target in that stack, and what the stack saves.
test-stacks: .venv/installed-dev .judges/installed .judges/megatron-bridge-0.8.0/installed \
		.judges/ms-swift/installed .judges/megatron-bridge-0.5.1/installed
	$(BIN)/python -m pytest -m stacks --numprocesses $(WORKERS) --dist loadfile

# Checkpoints that the real trainers and quantisers write.
test-trainers: .venv/installed-dev .judges/trainers/installed .judges/torchao/installed \
		.judges/megatron-bridge-0.8.0/installed
	$(BIN)/python -m pytest -m trainers --numprocesses $(WORKERS) --dist loadfile

# Buckets, in a MinIO and a SeaweedFS that the tests start on loopback. They need micromamba.
test-s3: .venv-oldest/installed .judges/trainers/installed .judges/seaweedfs/bin/weed \
		.judges/minio/bin/minio
	$(BIN)/python -m pytest -m s3 --numprocesses $(WORKERS) --dist loadfile

# GGUF in the real llama.cpp, which is 1 GB. It needs micromamba and a C compiler.
test-gguf: .venv/installed-dev .judges/llama.cpp/bin/llama-quantize
	$(BIN)/python -m pytest -m gguf --numprocesses $(WORKERS)

# Needs Chromium on the PATH.
test-browser: .venv/installed-dev
	$(BIN)/python -m pytest -m browser

# MindSpore is 3 GB and needs numpy 1, so it has an environment of its own.
test-mindspore: .venv/installed-dev .venv-mindspore/installed
	MINDSPORE_PYTHON=$(CURDIR)/.venv-mindspore/bin/python $(BIN)/python -m pytest -m mindspore

# The oldest version of each dependency, beside transformers 4.
test-oldest: .venv/installed-dev .venv-oldest/installed
	$(BIN)/python -m pytest -m oldest

# Install the wheel, and the last commit, each into a fresh environment, and run them there.
test-wheel: .venv/installed-dev
	$(BIN)/python -m pytest -m install

# All that the checks above install.
environments: .venv/installed-dev .venv-mindspore/installed .venv-oldest/installed .judges/installed \
		.judges/megatron-bridge-0.8.0/installed .judges/trainers/installed .judges/torchao/installed \
		.judges/ms-swift/installed .judges/megatron-bridge-0.5.1/installed \
		.judges/seaweedfs/bin/weed .judges/minio/bin/minio .judges/llama.cpp/bin/llama-quantize

benchmark: .venv/installed-dev .venv-baseline/installed .venv-llm-compressor/installed \
		.judges/trainers/installed .judges/seaweedfs/bin/weed
	$(BIN)/python -m benchmarks.run --baseline-python .venv-baseline/bin/python $(ARGS)

# pip compiles no editable install, and under PYTHONDONTWRITEBYTECODE each command would do it anew.
.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(PIP) --editable .
	$(BIN)/python -m compileall -q ckptflow conf flows tasks tests
	touch $@

.venv/installed-dev: .venv/installed
	$(PIP) --editable '.[dask,s3,dev]'
	touch $@

# Kept out of .venv: where Python finds this half of Transformer Engine, importing Megatron fails.
.judges/installed: | .venv/installed
	$(UNPACK) --target .judges/transformer-engine transformer-engine==2.21.0 einops==0.8.1
	$(UNPACK) --target .judges/megatron-core-0.21.0 --python-version 3.12 megatron-core==0.21.0
	touch $@

.judges/megatron-bridge-0.8.0/installed: | .venv/installed
	$(UNPACK) --target $(@D) --python-version 3.12 megatron-bridge==0.8.0
	touch $@

# The nearest release that pip offers to the 0.5.2 that verl pins, with its megatron-core.
.judges/megatron-bridge-0.5.1/installed: | .venv/installed
	$(UNPACK) --target .judges/megatron-core-0.18.2 --python-version 3.12 megatron-core==0.18.2
	$(UNPACK) --target $(@D) --python-version 3.12 megatron-bridge==0.5.1
	touch $@

.judges/ms-swift/installed: | .venv/installed
	$(UNPACK) --target $(@D) ms-swift==4.6.0 mcore-bridge==1.8.0 accelerate==1.16.0 peft==0.22.0
	touch $@

# No trainer is a dependency. DeepSpeed has no wheel, and builds against the torch in .venv.
.judges/trainers/installed: | .venv/installed-dev
	DS_BUILD_OPS=0 DS_ACCELERATOR=cpu $(BIN)/python -m pip install --quiet --upgrade --no-deps \
		--no-build-isolation --target $(@D) --requirement tests/stores/producers/requirements.txt
	touch $@

# Apart from the trainers, which would all import it.
.judges/torchao/installed: | .venv/installed
	$(UNPACK) --target $(@D) torchao==0.18.0
	touch $@

.judges/minio/bin/minio:
	$(CONDA) --prefix $(CURDIR)/.judges/minio minio-server=2025.01.20.14.49.07

.judges/seaweedfs/bin/weed:
	$(CONDA) --prefix $(CURDIR)/.judges/seaweedfs seaweedfs=4.18

.judges/llama.cpp/bin/llama-quantize:
	$(CONDA) --prefix $(CURDIR)/.judges/llama.cpp 'llama.cpp=9222=cpu*'

.venv-oldest/installed: pyproject.toml constraints-oldest.txt
	$(PYTHON) -m venv .venv-oldest
	.venv-oldest/bin/python -m pip install --quiet --requirement constraints-oldest.txt --editable .
	touch $@

.venv-mindspore/installed:
	$(PYTHON) -m venv .venv-mindspore
	.venv-mindspore/bin/python -m pip install --quiet mindformers==1.9.0 mindspore==2.9.0 numpy==1.26.4
	touch $@

# transformers 4.47.1 is the last release whose wheel has the Meta-to-HF script.
.venv-baseline/installed:
	$(PYTHON) -m venv .venv-baseline
	.venv-baseline/bin/python -m pip install --quiet torch==2.13.0 transformers==4.47.1 \
		accelerate tiktoken blobfile sentencepiece protobuf
	touch $@

.venv-llm-compressor/installed:
	$(PYTHON) -m venv .venv-llm-compressor
	.venv-llm-compressor/bin/python -m pip install --quiet torch==2.13.0 llmcompressor==0.15.0
	touch $@
