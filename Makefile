PYTHON ?= python3
UV_VERSION := 0.13.15
JOBS ?= 200
SEED ?= 1
PORT ?= 8080
BIN := .venv/bin
SCRIPTS := airflow_provider_konduktor/_core/manifests/scripts
INSTALLED := .venv/.installed
# Little of what is installed is ever imported, so each module is compiled when it first is, and kept.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo ui test test-full unit soak bench package lint up down pins schema

demo: $(INSTALLED) ## Train on two nodes. With CONTEXT=<kube context>, on that cluster instead of the sandbox.
	@$(BIN)/python -m sandbox demo --context "$(CONTEXT)"

ui: $(INSTALLED) ## The sandbox and a whole Airflow with the example DAGs, on loopback, until Ctrl-C.
	@exec $(BIN)/python -m sandbox ui --port "$(PORT)"

test: lint ## Every check, and every test but the slow ones.
	$(BIN)/pytest --numprocesses=auto --dist=loadgroup -m "not slow"

test-full: lint ## The same, with the slow tests.
	$(BIN)/pytest --numprocesses=auto --dist=loadgroup

unit: lint ## The checks and tests that need no cluster and no root.
	$(BIN)/pytest -m "not sandbox"

soak: $(INSTALLED) ## 200 jobs under random faults. JOBS= and SEED= choose others.
	SOAK_JOBS=$(JOBS) SOAK_SEED=$(SEED) $(BIN)/pytest --capture=no -m sandbox tests/soak

bench: $(INSTALLED) ## Every published figure, in about 90 minutes. ONLY= names some of docs/reference/performance.md.
	@$(BIN)/python -m benchmarks $(ONLY)

package: $(INSTALLED) ## Install the wheel and the git URL into clean environments, and run a job from each.
	$(BIN)/pytest --verbose tests/package/installs.py

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo
	$(BIN)/python -m sandbox shellcheck .ci/run $(shell grep -l '^\#!' $(SCRIPTS)/*) $(SCRIPTS)/failures.sh

up down: $(INSTALLED) ## Start or stop the sandbox.
	@$(BIN)/python -m sandbox $@

pins: $(BIN)/uv ## Move requirements-dev.txt to the newest versions.
	$(BIN)/uv pip compile --quiet --upgrade --universal --python-version 3.11 --no-header --no-annotate \
		--group dev --all-extras --output-file requirements-dev.txt pyproject.toml

schema: $(INSTALLED) ## Write the task file's JSON Schema anew from the models.
	$(BIN)/python -m airflow_provider_konduktor._core.spec.schema > airflow_provider_konduktor/task.schema.json

$(BIN)/uv:
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("Python 3.11 or later is needed. Name one: make PYTHON=python3.12 ...")'
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --disable-pip-version-check uv==$(UV_VERSION)

$(INSTALLED): pyproject.toml requirements-dev.txt | $(BIN)/uv
	@echo "Installing Airflow and the Python tools into .venv ..."
	@$(BIN)/uv pip install --quiet --python $(BIN)/python -r requirements-dev.txt --editable .
	@touch $@
