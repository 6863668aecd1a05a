# The product runs on any later Python too, but the tests need Ray, which has no build for those yet.
PYTHON ?= $(or $(shell command -v python$$(cat .python-version)),python3)
# The manual's commands are tested on the Python that users have.
USERS_PYTHON ?= $(or $(shell command -v python3.15),$(PYTHON))
BIN := .venv/bin
# The tests start hundreds of Python processes, and each would compile its imports again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test lint alerts faults pins rules reference

demo: .venv/product
	$(BIN)/changeover demo

test: .venv/dev .venv/user/installed
	$(BIN)/pytest -q -n 8 --dist loadgroup

lint: .venv/dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

alerts:
	promtool test rules tests/alerts.yaml

faults: .venv/dev .venv/user/installed
	$(BIN)/pytest -n 2 --dist loadgroup -rP --all-faults

rules: .venv/product
	$(BIN)/python -m changeover.permissions > deploy/chart/files/rules.yaml

reference: .venv/product
	$(BIN)/python -m changeover.cli.reference > docs/reference.md

pins: .venv/product
	$(BIN)/pip install -q uv
	$(BIN)/uv pip compile -q --upgrade --universal --group dev --no-header --no-annotate pyproject.toml -o constraints.txt

.venv/product: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -q -c constraints.txt -e .
	touch $@

.venv/user/installed: .venv/product
	$(USERS_PYTHON) -m venv .venv/user
	.venv/user/bin/pip install -q -c constraints.txt -e .
	touch $@

.venv/dev: .venv/product
	$(BIN)/pip install -q --no-compile -c constraints.txt --group dev
	touch $@
