# Every target sets up what it needs in .venv. Only Python 3.10+ and make are required.
PYTHON ?= python3
BIN := .venv/bin
# The oldest releases that pyproject.toml allows. This jsonargparse is one that their LightningCLI accepts.
OLDEST := pytorch-lightning==2.2.0.post0 lightning==2.2.0.post0 torchmetrics==1.3.0.post0 'jsonargparse[signatures]==4.28.0'
OLDEST_RECIPES := jsonargparse==4.49.0 timm==1.0.10 pooch==1.8.0 transformers==4.40.0 'tokenizers<0.20' 'huggingface_hub<1'

.PHONY: demo test lint docs bench test-oldest

demo: .venv/has-core
	$(BIN)/lightning-selective demo

test: .venv/has-test
	$(BIN)/pytest -n 2 --dist worksteal $(ARGS)

lint: .venv/has-test .venv/has-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

docs: .venv/has-docs
	PATH="$(CURDIR)/$(BIN):$$PATH" mkdocs build

bench: .venv/has-bench
	$(BIN)/python -m benchmarks $(ARGS)

# The old releases go in a folder of their own, ahead of .venv's on the path, so that torch is not installed twice.
# Plugins are off for the recipes, as .venv's huggingface_hub announces one that the old release lacks.
test-oldest: .venv/has-test
	$(BIN)/pip install --quiet --upgrade --no-deps --target .venv/oldest $(OLDEST) 'setuptools<80'
	PYTHONPATH=$(CURDIR)/.venv/oldest $(BIN)/pytest -n 2 --dist worksteal --ignore-glob '*recipe*' $(ARGS)
	$(BIN)/pip install --quiet --upgrade --no-deps --target .venv/oldest-recipes $(OLDEST_RECIPES)
	PYTHONPATH=$(CURDIR)/.venv/oldest-recipes PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 $(BIN)/pytest -p xdist -n 2 tests/test_*recipe*.py $(ARGS)

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/has-core: pyproject.toml | $(BIN)/python
	$(BIN)/pip install -e .
	touch $@

.venv/has-%: pyproject.toml | $(BIN)/python
	$(BIN)/pip install -e '.[$*]'
	touch $@
