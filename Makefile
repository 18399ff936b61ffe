# The tested version, if it is installed. Two of the extras have no build for a later one yet.
PYTHON ?= $(or $(shell command -v python$(shell cat .python-version)),python3)
BIN := .venv/bin

# uv compiles no bytecode, so Python must cache that of each module that it imports.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test mypy pytest install

demo: .venv/installed
	$(BIN)/ndg demo

test: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(MAKE) --jobs=2 --no-print-directory mypy pytest

mypy: .venv/installed-dev
	$(BIN)/mypy

# The variables make glibc reuse freed memory, which avoids page faults.
pytest: .venv/installed-dev
	MALLOC_MMAP_THRESHOLD_=2000000000 MALLOC_TRIM_THRESHOLD_=1000000000 $(BIN)/pytest -q -n 2 --dist worksteal

install: .venv/installed

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/installed: pyproject.toml constraints.txt | $(BIN)/pip
	$(BIN)/pip install --quiet --constraint constraints.txt --editable .
	touch $@

.venv/installed-dev: pyproject.toml constraints.txt | $(BIN)/pip
	$(BIN)/python .ci/install.py --editable '.[dev]'
	touch $@ .venv/installed
