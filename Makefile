PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

# An editable install has no bytecode. Where Python may not write any, each new process would
# compile the source again, and tuning starts many.
COMPILE = $(BIN)/python -m compileall -q tuner db measure server templates

.PHONY: demo test test-oldest lint bench cuda test-gpu gpu-bundle cluster clean

DEMO ?= build/demo
BUDGET ?= --time 40s
demo: $(VENV)/.fallback
	@mkdir -p $(DEMO) && rm -f $(DEMO)/tuning.db
	$(BIN)/python examples/mobilenet.py $(DEMO)/mobilenet.onnx
	$(BIN)/tuner tune $(DEMO)/mobilenet.onnx $(BUDGET) --db $(DEMO)/tuning.db
	$(BIN)/tuner build $(DEMO)/mobilenet.onnx --strict --db $(DEMO)/tuning.db \
		--write-lock $(DEMO)/mobilenet.lock > $(DEMO)/build.txt
	$(BIN)/tuner bench $(DEMO)/mobilenet.onnx --strict --lock $(DEMO)/mobilenet.lock

# ALL=1 adds the slow tests, and installs the large packages that some of them need.
test: $(VENV)/.$(if $(ALL),dev,test)
	@$(COMPILE)
	$(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist loadfile $(if $(ALL),--all) $(ARGS)

# Every dependency of the product at the oldest version that pyproject.toml allows.
test-oldest:
	$(MAKE) VENV=.venv-oldest .venv-oldest/bin/python
	$(PYTHON) -m scripts.oldest > .venv-oldest/oldest.txt
	PIP_CONSTRAINT=$(CURDIR)/.venv-oldest/oldest.txt $(MAKE) VENV=.venv-oldest test

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# These variables, where a machine sets them, slow the peers' BLAS.
bench: $(VENV)/.dev
	env -u OPENBLAS_CORETYPE -u OPENBLAS_L2_SIZE \
		$(BIN)/python -m benchmarks.kernels benchmarks/workloads/*.json $(ARGS)

# With a driver for CUDA 12, or a GPU older than sm_75: make cuda NVRTC=cuda12
NVRTC ?= cuda
cuda: $(VENV)/.base
	$(BIN)/pip install --quiet --editable '.[$(NVRTC)]'
	scripts/install-pycuda $(BIN)/python

test-gpu: $(VENV)/.dev cuda
	$(BIN)/pytest tests/cuda --gpu $(if $(FAULTS),--faults)
	$(BIN)/python -m benchmarks.gpu benchmarks/workloads/gpu/*.json benchmarks/workloads/*.json $(ARGS)

gpu-bundle: $(BIN)/python
	$(BIN)/python -m scripts.gpu_bundle $(ARGS)

cluster: $(VENV)/.server
	$(BIN)/python -m scripts.cluster $(ARGS)

.env:
	umask 077; for name in TUNER_TOKEN TUNER_READ_TOKEN POSTGRES_PASSWORD RABBITMQ_PASSWORD; do \
		echo $$name=$$($(PYTHON) -c 'import secrets; print(secrets.token_hex(24))'); done > $@

clean:
	rm -rf $(VENV) build

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("tuner needs Python 3.11+")'
	$(PYTHON) -m venv $(VENV)

$(VENV)/.base: pyproject.toml | $(BIN)/python
	$(BIN)/pip install --quiet --editable .
	@touch $@

$(addprefix $(VENV)/.,fallback server test dev): $(VENV)/.%: pyproject.toml | $(BIN)/python
	$(BIN)/pip install --quiet --editable '.[$*]'
	@$(COMPILE)
	@touch $@ $(VENV)/.base
