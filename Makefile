# Each target sets up .venv first. PYTHON=python uses the current environment as it is.
PYTHON ?= .venv/bin/python
FAISS ?= $(shell nvidia-smi -L >/dev/null 2>&1 && echo gpu || echo cpu)
SETUP = $(if $(filter .venv/bin/python,$(PYTHON)),.venv/installed)

.PHONY: demo test lint bench gpu-check

demo: $(SETUP)
	$(PYTHON) -m brgpu demo

# Processes with one thread each share the files: most tests are too small to use a second thread.
test: $(SETUP)
	OMP_NUM_THREADS=1 $(PYTHON) -m pytest -n logical --maxprocesses 4 --dist loadfile $(ARGS)

lint: $(SETUP)
	$(PYTHON) -m ruff check .
	$(PYTHON) -m ruff format --check .
	$(PYTHON) -m mypy
	$(PYTHON) -c "from importlinter.cli import lint_imports_command as run; run()" --no-cache

bench: $(SETUP)
	$(PYTHON) -m benchmarks $(ARGS)

# Installs nothing, so that it runs from a bare checkout on a machine with no network.
gpu-check:
	$(if $(wildcard $(PYTHON)),$(PYTHON),python3) -m benchmarks.gpu_check $(ARGS)

.venv/installed: pyproject.toml setup.py
	test -x .venv/bin/python || python3 -m venv .venv
	.venv/bin/python -m pip install --quiet --editable ".[$(FAISS),dev]"
	touch $@
