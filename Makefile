# The version in .python-version if it runs, else python3. A pyenv shim can exist and still fail, and
# in this directory pyenv applies .python-version to python3 too, so the fallback is resolved in /.
PRINT_EXECUTABLE := -c 'import sys; print(sys.executable)'
PYTHON ?= $(shell python$$(cat .python-version) $(PRINT_EXECUTABLE) 2>/dev/null \
	|| (cd / && python3 $(PRINT_EXECUTABLE)))
BIN := .venv/bin

.PHONY: book reproduce test browser bench slurm-check install

book: install
	$(BIN)/paperlib book

# JOBS chooses what is computed, as in JOBS="--model vit_b16". WHERE goes to `paperlib run` alone,
# as in WHERE="--slurm --partition gpu". The book is built from whatever finished, even on a failure.
reproduce: install
	status=0; \
	$(BIN)/paperlib fetch $(JOBS) || status=1; \
	$(BIN)/paperlib run $(JOBS) $(WHERE) || status=1; \
	$(BIN)/paperlib book || status=1; \
	exit $$status

test: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports --no-cache --no-logo
	$(BIN)/mypy
	OMP_NUM_THREADS=1 $(BIN)/pytest -n 2

# Builds the book from the shipped records alone, without your data and runs, and tests its pages.
browser: export PAPERLIB_DATA := $(CURDIR)/_build/empty/data
browser: export PAPERLIB_STORE := $(CURDIR)/_build/empty/store
browser: book
	OMP_NUM_THREADS=1 $(BIN)/pytest -n 2 browser_tests

# TIMM is a checkout of timm's repository. JOBS names jobs and options, as in JOBS="steady --turns 5",
# and JOBS=--help lists them. The table alone goes to standard output.
bench:
	@$(MAKE) --no-print-directory install >&2
	@$(BIN)/pip install -q -e '.[bench]' >&2
	@$(BIN)/python -m benchmarks $(if $(TIMM),--timm $(TIMM)) $(JOBS)

# Runs a smoke sweep on a private one-node Slurm. Needs root, and Debian's slurm-wlm and munge.
slurm-check: install
	$(BIN)/python tests/slurm_check.py

# Reinstalling papermill brings its stock script back. Reinstalling this project replaces it.
install: .venv/installed
	@grep -qs paperlib $(BIN)/papermill || $(BIN)/pip install -q --no-deps --force-reinstall -e .

.venv/installed: pyproject.toml
	@# An environment from an unsupported or deleted interpreter is recreated.
	$(BIN)/python -c 'import sys; sys.exit(sys.version_info < (3, 14))' 2>/dev/null \
		|| "$(PYTHON)" -m venv --clear .venv
	$(BIN)/pip install -e '.[dev]'
	touch $@
