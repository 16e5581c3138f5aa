# Each target installs what it needs into .venv. Pass options as in: make test ARGS="-k sqlite"
PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet --disable-pip-version-check

.PHONY: help demo test lint benchmark soak neighbours

help:
	@echo "make demo       run the subscription job on 10,000 subscribers"
	@echo "make test       test on SQLite, and on PostgreSQL, MariaDB and beanstalkd if installed"
	@echo "make lint       check style, types and imports"
	@echo "make benchmark  time queue-service beside its peers, in about half an hour"
	@echo "make soak       work for a long time while processes and servers are killed"
	@echo "make neighbours test beside other versions of what queue-service runs on"

demo: .venv/has-core
	@$(BIN)/python examples/subscriptions/demo.py $(ARGS)

# Four at once even on two cores, because many tests only wait on a process.
test: .venv/has-test .venv/has-django6-test
	$(BIN)/python -m pytest -n 4 --dist worksteal $(ARGS)

lint: .venv/has-lint
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

benchmark: .venv/has-benchmark .venv/has-django6-benchmark
	$(BIN)/python -m benchmarks $(ARGS)

soak: .venv/has-test
	$(BIN)/python -m tests.soak $(ARGS)

neighbours:
	tests/neighbours.sh $(ARGS)

.venv/has-pip:
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit(\
	"This needs Python 3.11 or later. Name one, as in: make PYTHON=python3.12")'
	$(PYTHON) -m venv .venv
	$(INSTALL) "pip>=25.1"
	@touch $@

.venv/has-core: pyproject.toml .venv/has-pip
	$(INSTALL) --editable .
	@touch $@

# Django 6 needs Python 3.12, so it gets an environment of its own. Without one, it is skipped.
.venv/has-django6-%: pyproject.toml .venv/has-pip
	@if python=$$(tests/find_python_for_django6.sh); then \
	    "$$python" -m venv --without-pip .venv/django6 && \
	    $(BIN)/python -m pip --python .venv/django6/bin/python install --quiet \
	        --disable-pip-version-check --editable ".[mysql,postgresql,web]" --group django6-$* && \
	    touch $@; \
	else echo "Skipping Django 6, which needs Python 3.12 or later on PATH or in pyenv."; fi

.venv/has-%: pyproject.toml .venv/has-pip
	$(INSTALL) --editable ".[asyncio,beanstalkd,flask,mysql,postgresql,web,xlsx]" --group $*
	@touch $@
