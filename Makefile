# Each target makes what it needs. PYTHON must be 3.11 or later.
PYTHON ?= python3
BIN := .venv/bin

# Programs that `make tools` installed, and the old TensorFlow, are used when they are there.
export PATH := $(PATH):$(CURDIR)/.tools/bin
export TF216_PYTHON ?= $(wildcard $(CURDIR)/.venv-tf216/bin/python)
TEST_FLAGS ?= -m 'not slow'
TENSORFLOW := $(if $(filter Linux-x86_64,$(shell uname -s)-$(shell uname -m)),tensorflow-cpu,tensorflow)

APT := $(if $(filter 0,$(shell id -u)),,sudo) env DEBIAN_FRONTEND=noninteractive apt-get -qq
# Installs Debian packages, unless they are there.
debian = dpkg -s $(1) >/dev/null 2>&1 || { $(APT) update && $(APT) install --no-install-recommends $(1) >/dev/null; }
# Installs what tests/platforms needs for another platform's Python, given uv's name and a folder.
wheels = $(BIN)/uv pip install -q --python $(BIN)/python --python-platform $(1) --python-version 3.11 \
	--only-binary :all: --target $(2) -r pyproject.toml --extra s3 --extra gcs --extra azure \
	--extra safetensors --extra keras --extra testing pytest-timeout hypothesis cryptography google-crc32c

.PHONY: demo test lint frameworks models tools bench stress fuzz packaging docs windows arm

demo: .venv-demo/installed
	.venv-demo/bin/tvfs ckpt ls --tree --depth 3 examples/checkpoint
	.venv-demo/bin/tvfs ckpt stats examples/checkpoint --exclude '*OPTIMIZER_SLOT*'
	.venv-demo/bin/python examples/read_checkpoint.py

test: .venv/installed
	$(BIN)/pytest -q -n auto --maxprocesses 4 --dist loadgroup $(TEST_FLAGS)

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

frameworks: .venv/frameworks .venv-tf216/installed

models: .models/distilgpt2/model.safetensors

tools: .tools/bin/minio .tools/bin/weed .tools/bin/azurite-blob

bench: frameworks tools .tools/bin/aws
	$(BIN)/pip install -q s3torchconnector tenacity
	$(BIN)/python -m benchmarks $(SUITES)

stress: .venv/frameworks tools models
	$(BIN)/python -m tests.stress.kill_saves
	STRESS=1 $(BIN)/pytest -q tests/checkpoint/test_faults.py -k azure
	STRESS=1 $(BIN)/pytest -q tests/commands/test_backups.py tests/commands/test_random_trees.py
	STRESS=1 $(BIN)/pytest -q tests/runtime/test_huggingface.py -k distilgpt2
	$(BIN)/python -m tests.checkpoint.interleaving 100
	STRESS=1 $(BIN)/pytest -q -n auto tests/checkpoint/test_run_faults.py -k two_jobs

fuzz: .venv/frameworks
	$(BIN)/pip install -q -e '.[fuzz]'
	$(BIN)/python -m tests.fuzz.fuzz_checkpoints -max_total_time=120
	$(BIN)/python -m tests.fuzz.fuzz_pickles -max_total_time=120
	$(BIN)/python -m tests.fuzz.fuzz_dcp -max_total_time=120
	$(BIN)/python -m tests.fuzz.fuzz_models -max_total_time=300
	$(BIN)/python -m tests.fuzz.fuzz_records -max_total_time=120
	$(BIN)/python -m tests.fuzz.fuzz_kernels 120

docs: .venv/frameworks
	$(BIN)/pip install -q pdoc
	$(BIN)/pdoc --no-show-source --output-directory build/api tensorvfs tensorvfs.checkpoint.tools tensorvfs.testing
	$(BIN)/python -m docs.draw_terminal

packaging: .venv/installed
	$(BIN)/python -m tests.packaging $(if $(NEWEST),--newest $(NEWEST))

windows: .windows/installed tools
	$(BIN)/python -m tests.platforms windows $(PLATFORM_TESTS)

arm: .arm/installed tools
	$(BIN)/python -m tests.platforms arm $(PLATFORM_TESTS)

# Python 3.12 calls a function that Wine 8 lacks.
.windows/installed: pyproject.toml tests/platforms/process_prng.c | .venv/installed
	$(call debian,wine wine64 gcc-mingw-w64-x86-64-win32)
	rm -rf $(@D)
	micromamba create -y -q -p $(CURDIR)/$(@D) --platform win-64 -c conda-forge python=3.11
	$(call wheels,x86_64-pc-windows-msvc,$(@D)/Lib/site-packages)
	x86_64-w64-mingw32-gcc -shared -o $(@D)/bcryptprimitives.dll tests/platforms/process_prng.c
	touch $@

.arm/installed: pyproject.toml | .venv/installed
	$(call debian,qemu-user gcc-aarch64-linux-gnu libc6-dev-arm64-cross)
	rm -rf $(@D)
	micromamba create -y -q -p $(CURDIR)/$(@D) --platform linux-aarch64 -c conda-forge python=3.11
	$(call wheels,aarch64-manylinux_2_36,$(@D)/lib/python3.11/site-packages)
	touch $@

.venv-demo/installed: pyproject.toml
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install -q -e .
	touch $@

.venv/installed: pyproject.toml setup.py tensorvfs/base/_kernels.c tensorvfs/runtime/tensorflow/_shim.c tensorvfs/plugins/native/_stand_ins.c
	$(PYTHON) -m venv $(@D)
	$(BIN)/pip install -q -e '.[dev]'
	touch $@

.venv/frameworks: .venv/installed
	$(BIN)/pip install -q $(TENSORFLOW) torch==2.13.0 torchdata tensorboard jax optax flax orbax-checkpoint onnx transformers accelerate lightning
	touch $@

# TensorFlow 2.16 has the longer plugin table. The newest Keras cannot save with its numpy.
.venv-tf216/installed: pyproject.toml
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install -q $(TENSORFLOW)==2.16.2 tensorflow-io==0.37.1 keras==3.3.3 pytest -e '.[s3]'
	touch $@

.models/distilgpt2/model.safetensors: | .venv/installed
	$(BIN)/hf download distilbert/distilgpt2 config.json model.safetensors --local-dir $(@D)

.tools/bin/minio:
	micromamba create -y -q -p $(CURDIR)/.tools -c conda-forge minio-server s5cmd rclone nodejs

.tools/bin/weed: | .tools/bin/minio
	micromamba install -y -q -p $(CURDIR)/.tools -c conda-forge seaweedfs

.tools/bin/azurite-blob: | .tools/bin/minio
	npm install --global --prefix $(CURDIR)/.tools --ignore-scripts --no-audit --no-fund azurite@3.35

.tools/bin/aws: | .tools/bin/minio
	$(PYTHON) -m venv .tools/awscli
	.tools/awscli/bin/pip install -q awscli
	ln -sf ../awscli/bin/aws $@
