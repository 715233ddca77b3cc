# Each command creates .venv on first use. To choose a PyTorch build, name it: make test TORCH='torch==2.13.0'
PYTHON ?= python3
# A CPU build in a local wheel folder (pip's --find-links) spares a machine without a GPU several gigabytes.
TORCH ?= $(shell command -v nvidia-smi >/dev/null || ls $$PIP_FIND_LINKS/torch-*+cpu-*.whl 2>/dev/null | tail -n 1)
BIN := .venv/bin

.PHONY: demo test test-all lint docs

demo: .venv/installed
	$(BIN)/accelerate launch --config_file accelerate_config.yaml train_scripts/train_edm.py

test: .venv/installed
	$(BIN)/pytest -n 2 --dist worksteal -m 'not slow'

test-all: test
	$(BIN)/pytest -n 2 --dist worksteal -m slow

docs: .venv/installed
	$(BIN)/python docs/configuration.py

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# The tests compare with torch-fidelity, and need none of the torchvision that it would bring.
.venv/installed: setup.py
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet $(or $(TORCH),torch)
	$(BIN)/pip install --quiet --editable '.[dev]'
	$(BIN)/pip install --quiet --no-deps torch-fidelity
	touch $@
