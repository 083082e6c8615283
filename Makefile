PYTHON ?= python3
UV_VERSION := 0.13.15
JOBS ?= 500
SEED ?= 1
PORT ?= 8080
BIN := .venv/bin
SCRIPTS := airflow_provider_konduktor/_core/manifests/scripts
RUN_ALONE := tests/portability/test_launchers.py tests/releases/test_example.py
OTHER_JOBSETS := 0.10.1 0.13.0
JOB_TESTS := tests/jobs tests/manifests tests/recovery/test_lost_nodes.py tests/recovery/test_queues_and_manifests.py
INSTALLED := .venv/.installed
# Little of what is installed is ever imported, so each module is compiled when it first is, and kept.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: help demo ui test test-full test-jobsets unit soak bench package lint up down pins schema

help: ## List the targets.
	@awk -F ':.*## ' '/^[a-z][a-z -]*:.*## / { printf "  %-13s %s\n", $$1, $$2 }' $(MAKEFILE_LIST)

demo: $(INSTALLED) ## Train on two nodes. With CONTEXT=<kube context>, on that cluster instead of the sandbox.
	@$(BIN)/python -m sandbox demo --context "$(CONTEXT)"

ui: $(INSTALLED) ## Run the sandbox and an Airflow with the example DAGs on 127.0.0.1:8080, or PORT=, until Ctrl-C.
	@exec $(BIN)/python -m sandbox ui --port "$(PORT)"

test: lint ## Run lint and the tests that are not marked slow, as CI does.
	$(BIN)/pytest --numprocesses=auto --dist=loadgroup --durations=15 -m "not slow"

# vLLM takes every core, and tests that run beside it miss their timeouts. Ray gives a node a fixed 30 s to start,
# which it can miss beside other tests.
test-full: lint ## Run lint and the tests, including the slow ones.
	$(BIN)/pytest --numprocesses=auto --dist=loadgroup --durations=15 $(addprefix --ignore=,$(RUN_ALONE))
	$(BIN)/pytest $(RUN_ALONE)

test-jobsets: $(INSTALLED) ## Run the tests of jobs on the oldest and the newest JobSet.
	for version in $(OTHER_JOBSETS); do \
		KONDUKTOR_SANDBOX_JOBSET=$$version $(BIN)/pytest --numprocesses=auto --dist=loadgroup -m sandbox $(JOB_TESTS) || exit; \
	done

unit: lint ## Run lint and the tests that need no cluster and no root.
	$(BIN)/pytest -m "not sandbox and not slow"

soak: $(INSTALLED) ## Run 500 jobs under random faults. JOBS= and SEED= choose others.
	SOAK_JOBS=$(JOBS) SOAK_SEED=$(SEED) $(BIN)/pytest --capture=no -m sandbox tests/soak

bench: $(INSTALLED) ## Measure every published figure, which takes over an hour. ONLY= names some benchmarks.
	@$(BIN)/python -m benchmarks $(ONLY)

package: $(INSTALLED) ## Install the wheel and the git URL into clean environments, and run a job from each.
	$(BIN)/pytest --verbose tests/package/installs.py

lint: $(INSTALLED) ## Run ruff, mypy, import-linter and ShellCheck.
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

schema: $(INSTALLED) ## Generate the task file's JSON Schema from the models.
	$(BIN)/python -m airflow_provider_konduktor._core.spec.schema > airflow_provider_konduktor/task.schema.json

$(BIN)/uv:
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("Python 3.11 or later is needed. Name one: make PYTHON=python3.12 ...")'
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --disable-pip-version-check uv==$(UV_VERSION)

$(INSTALLED): pyproject.toml requirements-dev.txt | $(BIN)/uv
	@echo "Installing Airflow and the Python tools into .venv ..."
	@$(BIN)/uv pip install --quiet --python $(BIN)/python -r requirements-dev.txt --editable .
	@touch $@
