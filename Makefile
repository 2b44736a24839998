PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.installed
CUDA_VENV ?= .venv-cuda
CUDA_TORCH ?= torch==2.14.1 torchvision==0.29.1
NULL_GPU := $(CUDA_VENV)/nullgpu/libcuda.so.1
PRINT_PACKAGES := import sysconfig; print(sysconfig.get_path("purelib"))

.PHONY: install install-cuda demo test test-cuda test-slow lint benchmark gpu-check

install: $(READY)

$(READY): pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --constraint constraints.txt --editable '.[dev]'
	touch $@

install-cuda: $(NULL_GPU)

# A CUDA build of torch, and Liger. Every other package comes from .venv.
$(CUDA_VENV)/.installed: | $(READY)
	$(PYTHON) -m venv $(CUDA_VENV)
	$(CUDA_VENV)/bin/python -m pip install --no-compile $(CUDA_TORCH)
	$(CUDA_VENV)/bin/python -m pip install --no-compile --no-deps liger-kernel==0.8.7
	$(BIN)/python -c '$(PRINT_PACKAGES)' > "$$($(CUDA_VENV)/bin/python -c '$(PRINT_PACKAGES)')/project.pth"
	touch $@

$(NULL_GPU): $(CUDA_VENV)/.installed tests/nullgpu/build.py $(wildcard tests/nullgpu/src/*)
	$(CUDA_VENV)/bin/python tests/nullgpu/build.py

demo: $(READY)
	$(BIN)/python examples/demo/write_text.py runs/demo-text.jsonl
	$(BIN)/samestep train examples/demo/demo.yaml
	$(BIN)/samestep generate runs/demo 'The "for" statement' --max-new-tokens 100

test: $(READY)
	$(BIN)/python -m pytest --numprocesses auto --maxprocesses 4 --dist worksteal

test-cuda: $(READY) $(NULL_GPU)
	NULLGPU_VENV=$(abspath $(CUDA_VENV)) tests/nullgpu/python -m pytest tests/cuda --numprocesses auto --maxprocesses 4 --dist worksteal
	PYTHONPATH=src $(CUDA_VENV)/bin/python -m pytest tests/modalities/test_images.py tests/modalities/test_media_generation.py -k 'qwen or mistral'

test-slow: $(READY)
	$(BIN)/python -m pytest -m slow --numprocesses auto --maxprocesses 4 --dist worksteal

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

benchmark: $(READY)
	$(BIN)/python benchmarks/run.py

# It installs nothing, so it runs in the environment that $(PYTHON) belongs to. See benchmarks/README.md.
gpu-check:
	$(PYTHON) benchmarks/gpu_check.py $(PARTS) $(if $(OUT),--out $(OUT)) $(if $(MINUTES),--minutes $(MINUTES))
