# Every target sets up .venv first. Try another torch with: make test TORCH=2.14.1
PYTHON ?= python3
TORCH ?= 2.11.0
VENV ?= .venv
JOBS ?= 2

BIN := $(VENV)/bin
INSTALLED := $(VENV)/installed-torch-$(TORCH)

.PHONY: demo test lint wheel-test

demo: $(INSTALLED)
	$(BIN)/titan-mxfp8 train

test: $(INSTALLED)
	OMP_NUM_THREADS=1 $(BIN)/pytest -q --numprocesses $(JOBS) --dist loadfile --durations 10

lint: $(INSTALLED)
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy

wheel-test: $(INSTALLED)
	bash .ci/wheel-test $(VENV)

$(INSTALLED): pyproject.toml
	$(PYTHON) -m venv $(VENV)
	rm -f $(VENV)/installed-torch-*
	$(BIN)/pip install --quiet uv
	$(BIN)/uv pip install --python $(BIN)/python torch==$(TORCH) --editable '.[dev]'
	touch $@
