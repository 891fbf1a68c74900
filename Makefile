PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/.installed
# The tests mostly wait for pods and processes, so even two cores serve three workers.
WORKERS ?= 3
DURATIONS ?= 10
PYTEST := $(BIN)/pytest --numprocesses=$(WORKERS) -ra --durations=$(DURATIONS)

.PHONY: train test test-local test-oldest test-cluster test-versions test-release lint format docs install pins

train: $(INSTALLED)
	$(BIN)/qnd run manifests/examples/mnist.yaml

ifdef TESTS
test: $(INSTALLED)
	$(PYTEST) --dist=loadgroup $(TESTS)
else
# The tests on the cluster mostly wait and the others mostly compute, so they run side by side.
test: $(INSTALLED)
	$(MAKE) --jobs --keep-going --output-sync --no-print-directory test-local test-oldest test-cluster
endif

test-local: $(INSTALLED)
	$(PYTEST) --dist=loadgroup --ignore=tests/e2e

test-oldest: $(INSTALLED)
	QND_TASKS=2 $(BIN)/python scripts/versions.py 2.19 -- tests/trainer/test_fit_parity.py

# Exclusive tests go by themselves, so that none waits for the cluster to empty.
test-cluster: $(INSTALLED)
	$(PYTEST) tests/e2e -m exclusive --numprocesses=0; first=$$?; \
	  $(PYTEST) tests/e2e -m 'not exclusive' --maxschedchunk=1 && test $$first = 0
	$(AFTER_CLUSTER)

test-versions: $(INSTALLED)
	$(BIN)/python scripts/versions.py $(VERSIONS) -- --numprocesses=$(WORKERS) $(TESTS)

test-release: $(INSTALLED)
	scripts/check-release.sh

lint: $(INSTALLED)
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	MYPYPATH=benchmarks:scripts $(BIN)/mypy scripts/*.py benchmarks/*.py
	$(BIN)/lint-imports

format: $(INSTALLED)
	$(BIN)/ruff check --fix-only
	$(BIN)/ruff format

docs: $(INSTALLED)
	$(BIN)/python scripts/reference.py docs/reference

install: $(INSTALLED)

# One list for every Python, processor and image. `UPGRADE=--upgrade` also moves pins that still fit.
pins: | $(BIN)/uv
	echo hatchling | $(BIN)/uv pip compile --quiet pyproject.toml - --extra trainer --extra gpu \
	  --universal --python-version 3.11 --no-annotate --custom-compile-command 'make pins' \
	  --output-file constraints.txt $(UPGRADE)

$(BIN)/uv:
	test -x $(BIN)/python || $(PYTHON) -m venv --without-pip .venv
	$(BIN)/python -m ensurepip >/dev/null
	$(BIN)/python -m pip install --quiet uv

# Without bytecode, the tasks of the first job would all compile TensorFlow at once.
$(INSTALLED): pyproject.toml constraints.txt | $(BIN)/uv
	$(BIN)/uv pip install --quiet --compile-bytecode --python $(BIN)/python \
	  --constraints constraints.txt --editable '.[trainer,dev]'
	touch $@
