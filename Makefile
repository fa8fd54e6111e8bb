# In the conda environment of environment.yml nothing is installed. ENV=FOLDER names any other.
IN_CONDA := $(shell ls -d "$$CONDA_PREFIX"/lib/python*/site-packages/jupyter_book-1.* \
	"$$CONDA_PREFIX"/lib/python*/site-packages/repulsive-* >/dev/null 2>&1 && echo yes)
ENV ?= $(if $(IN_CONDA),$(CONDA_PREFIX),.venv)
PYTHON ?= python3
BUILD ?= .
SOURCE := $(BUILD)/_build/source
RUN := "$(ENV)/bin/python" -m
READY := $(if $(filter .venv,$(ENV)),.venv/ready)
NEW_ENOUGH := -c "import sys; sys.exit(sys.version_info < (3, 15))"
CHECK_PYTHON := "$(PYTHON)" $(NEW_ENOUGH) \
	|| { echo "Python 3.15 or later is needed. Name one: make PYTHON=python3.15"; exit 1; }
INSTALL := $(RUN) pip install --quiet --constraint constraints.txt --build-constraint constraints.txt
export PYTHONPATH := $(CURDIR):$(CURDIR)/notebooks
export TQDM_DISABLE := 1

.PHONY: setup constraints book html test unit lint refresh lab

setup: $(READY)

.venv/ready: pyproject.toml constraints.txt
	@$(CHECK_PYTHON)
	.venv/bin/python $(NEW_ENOUGH) 2>/dev/null && test -x .venv/bin/pip \
		|| "$(PYTHON)" -m venv --clear .venv
	$(INSTALL) --editable ".[book,test]"
	touch $@

# This does not depend on `setup`, which fails when the current pins cannot be installed.
constraints:
	@$(CHECK_PYTHON)
	"$(PYTHON)" scripts/write_constraints.py

# Sphinx reads a fresh copy, so that no older output survives and no tracked file changes.
book html: setup
	rm -rf "$(BUILD)/_build"
	mkdir -p "$(SOURCE)/notebooks"
	cp -R _config.yml _toc.yml book "$(SOURCE)"
	$(RUN) support.execute --copy "$(SOURCE)/notebooks" $(if $(filter html,$@),--reuse)
	"$(ENV)/bin/jupyter-book" build "$(SOURCE)" --path-output "$(BUILD)" \
		--warningiserror --keep-going -q

refresh: setup
	$(RUN) support.execute $(CHAPTERS)
	$(RUN) support.publish book/key.png

test: setup
	OMP_NUM_THREADS=1 $(RUN) pytest -n auto --dist loadscope --no-loadscope-reorder \
		--nbval --nbval-current-env --nbval-cell-timeout 1800 notebooks/*.ipynb tests

unit: setup
	$(RUN) pytest -m "not book"

lint: setup
	$(RUN) ruff check .
	$(RUN) ruff format --check .
	$(RUN) mypy

# It starts from here, so that links to the pages in book/ work.
lab: setup
	$(if $(READY),$(INSTALL) jupyterlab)
	env -u TQDM_DISABLE "$(ENV)/bin/jupyter-lab" --LabApp.default_url=/lab/tree/notebooks/01_idea.ipynb
