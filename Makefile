# The recipes call nothing but Python, so that they run under any shell.
VENV ?= .venv
ifeq ($(OS),Windows_NT)
PYTHON ?= python
VENV_PYTHON := "$(VENV)/Scripts/python"
else
PYTHON ?= python3
VENV_PYTHON := "$(VENV)/bin/python"
endif
TOUCH = $(PYTHON) -c "open('$@', 'w').close()"

.PHONY: run test lint

run: $(VENV)/.installed
	$(VENV_PYTHON) app.py

test: $(VENV)/.installed-dev
	$(PYTHON) -c "import shutil, sys; sys.exit(not shutil.which('chromium'))" || $(VENV_PYTHON) -m playwright install chromium
	$(VENV_PYTHON) -m pytest --numprocesses 2 --dist worksteal

lint: $(VENV)/.installed-dev
	$(VENV_PYTHON) -m ruff check .
	$(VENV_PYTHON) -m ruff format --check .
	$(VENV_PYTHON) -m mypy
	$(VENV_PYTHON) -c "from importlinter.cli import lint_imports_command as lint; lint()"

$(VENV)/.installed: requirements.txt pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(VENV_PYTHON) -m pip install -e .
	$(TOUCH)

$(VENV)/.installed-dev: $(VENV)/.installed requirements-dev.txt
	$(VENV_PYTHON) -m pip install -r requirements-dev.txt
	$(TOUCH)
