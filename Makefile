# Each target creates or reuses a virtual environment and installs what it needs.
# Another interpreter gets its own: make test PYTHON=python3.12
PYTHON ?= python3
VENV ?= .venv$(if $(filter-out python3,$(PYTHON)),-$(shell $(PYTHON) -c 'import platform; print(platform.python_version())'))
BIN = $(VENV)/bin
PYTEST = $(BIN)/pytest -q -n auto --dist worksteal

# Only the modules that get imported are compiled, on first use, so keep their bytecode.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo search generate finetune recommender transcribe parallel test test-exhaustive test-peers test-speech lint bench results accelerators device-check api docs notebooks dist
.PRECIOUS: $(VENV)/.has-%

demo: $(VENV)/.has-examples
	$(BIN)/python examples/speaker_id.py

# make search QUERY='parse a date' MODEL=folder
search: $(VENV)/.has-search
	$(BIN)/python examples/semantic_search.py $(if $(MODEL),--model "$$MODEL") -- "$$QUERY"

# make generate ARGS='"Name a color." "Count to five." --model folder'
generate: $(VENV)/.has-generate
	$(BIN)/python examples/generate.py $(ARGS)

# If it is interrupted, run it again and it resumes.
finetune: $(VENV)/.has-finetune
	$(BIN)/python examples/finetune.py $(ARGS)

# Run it again with a larger ARGS='--epochs 12', and it resumes.
recommender: $(VENV)/.has-recommender
	$(BIN)/python examples/recommender.py $(ARGS)

# make transcribe ARGS='one.wav two.flac --model folder'
transcribe: $(VENV)/.has-transcribe
	$(BIN)/python examples/transcribe.py $(ARGS)

parallel: $(VENV)/.has-examples
	JAX_NUM_CPU_DEVICES=4 $(BIN)/python examples/data_parallel.py

test: $(VENV)/.has-test
	$(PYTEST) -m 'not exhaustive' $(ARGS)

test-exhaustive: $(VENV)/.has-test
	$(PYTEST) -m exhaustive $(ARGS)

# Installs torch, which takes minutes where it comes with CUDA.
test-peers: $(VENV)/.has-test-peers
	$(PYTEST) -m needs $(ARGS)

# Downloads 400 MB: the speech model and its clips.
test-speech: $(VENV)/.has-test-speech
	$(BIN)/pytest -q tests/speech/test_wav2vec2.py $(ARGS)

lint: $(VENV)/.has-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports
	$(BIN)/mypy

# The newest jax needs Python 3.12: make bench PYTHON=python3.12
# VENV=folder uses an environment that exists, such as conda's with its own torch.
bench: $(VENV)/.has-benchmarks
	$(BIN)/python -m benchmarks '$(FILTER)' $(ARGS)

# Writes the figures in the README and the manual from benchmarks/results.
results: $(VENV)/.has-docs
	$(BIN)/python -m benchmarks.publish

# Needs no device, but Python 3.12 or newer, and has an environment of its own.
accelerators: .venv-accelerators/.ready
	.venv-accelerators/bin/pytest -q -n auto --dist worksteal --confcutdir tests/accelerators tests/accelerators $(ARGS)

.venv-accelerators/.ready: pyproject.toml
	python=$$(bash .ci/newer-python $(PYTHON)) && "$$python" -m venv .venv-accelerators
	.venv-accelerators/bin/python -m pip install -q --no-compile -e '.[accelerators]'
	touch $@

# Installs nothing: it uses the jax of PYTHON, which knows the device, or else that of VENV.
device-check:
	@python=$(PYTHON); $$python -c 'import jax' 2>/dev/null || ! [ -x $(BIN)/python ] || python=$(BIN)/python; \
	$$python -m device_check $(ARGS)

# Writes docs/api.md from the records and docstrings.
api: $(VENV)/.has-test
	$(BIN)/python -m tests.records.pages

# Runs the notebooks too, except the Conformer's.
docs: $(VENV)/.has-docs
	$(BIN)/sphinx-build -q -W --keep-going -E docs build/docs

# Refreshes the outputs that are stored in the notebooks.
notebooks: $(VENV)/.has-docs
	$(BIN)/jupyter execute --inplace notebooks/*.ipynb

dist: $(VENV)/.has-dist
	$(BIN)/python -m build

$(VENV)/.has-%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install -q --no-compile -e '.[$*]'
	touch $@

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)
