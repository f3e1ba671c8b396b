# Every target sets up .venv by itself. Only Python 3.15 and make are needed.
PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo lab docs test check export

demo: .venv/.package
	$(BIN)/clipartt demo

lab: .venv/.lab
	$(BIN)/jupyter lab --ServerApp.root_dir=. nbs/index.ipynb

test: check
	$(BIN)/pytest -m "not slow and not shared"

check: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy clipartt_nb scripts
	$(BIN)/clipartt data ViT-B/32 RN50
	OMP_NUM_THREADS=1 $(BIN)/nbdev-test --n-workers 2

export: .venv/.dev
	$(BIN)/ruff format .
	$(BIN)/nbdev-clean
	$(BIN)/nbdev-export
	$(BIN)/python scripts/pages.py readme

docs: .venv/.dev
	$(BIN)/python scripts/pages.py site

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/.package: settings.ini setup.py | $(BIN)/python
	$(BIN)/pip install --quiet --editable .
	touch $@

EXTRAS_dev := dev,diffusion
EXTRAS_lab := lab
.venv/.dev .venv/.lab: .venv/.%: settings.ini setup.py | $(BIN)/python
	$(BIN)/pip install --quiet --editable ".[$(EXTRAS_$*)]"
	touch $@ .venv/.package
