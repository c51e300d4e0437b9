PYTHON ?= python3
BIN := .venv/bin
COMPOSE ?= docker compose

.PHONY: run compose test test-console model lint lock

run: .venv/installed
	$(BIN)/orderflow up $(ARGS)

compose:
	sh deploy/compose/secrets.sh
	$(COMPOSE) up --build $(ARGS)

# Each worker has its own PostgreSQL and RabbitMQ. Many tests wait for a lease or a time-out, so three suit two cores.
test: lint
	$(BIN)/pytest --numprocesses=3 --dist=worksteal $(ARGS)

test-console: .venv/installed
	$(BIN)/pytest -m console $(ARGS)

# example
.PHONY: test-image test-removal

test-image: .venv/installed
	$(BIN)/pytest -m image $(ARGS)

# All of tests/shared once more, in a copy without the example.
test-removal: .venv/installed
	ALL_OF_SHARED=1 $(BIN)/pytest tests/tools/test_forking.py -k without_the_example
# /example

model:
	sh model/check.sh

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/orderflow contracts --strict

lock:
	$(BIN)/uv pip compile --quiet --all-extras --universal --python-version 3.11 \
		--no-header --annotation-style line --output-file requirements.lock pyproject.toml

.venv/installed: pyproject.toml requirements.lock
	test -d .venv || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --disable-pip-version-check --constraint requirements.lock uv
	$(BIN)/uv pip install --quiet --python $(BIN)/python --compile-bytecode \
		--constraint requirements.lock --all-extras --requirement pyproject.toml --editable .
	touch $@
