PYTHON ?= python3
EXTRAS ?= all,dev
BIN := .venv/bin
INSTALLED := .venv/.installed
GCIDE := .venv/usr/share/dictd/gcide.dict.dz
BENCH_NEEDS := .venv/.extra-peers .venv/.extra-bench $(BIN)/lmplz $(GCIDE)

.PHONY: train test lint docs site bench install

train: $(INSTALLED)
	$(BIN)/lm train $(ARGS)

test: $(INSTALLED)
	$(BIN)/pytest --numprocesses=auto --maxprocesses=8 --dist=loadfile $(ARGS)

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy lm configs launch examples benchmarks scripts
	$(BIN)/lint-imports

docs: $(INSTALLED)
	$(BIN)/python scripts/reference.py

site: .venv/.extra-site
	$(BIN)/mkdocs build --strict

# A peer that cannot be installed costs only its own rows, and the table names them.
bench: $(INSTALLED)
	@$(MAKE) --keep-going --no-print-directory $(BENCH_NEEDS) >&2 || true
	@PATH="$(CURDIR)/$(BIN):$$PATH" $(BIN)/python benchmarks/run.py $(ARGS)

install: $(INSTALLED)

$(INSTALLED): pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable ".[$(EXTRAS)]"
	touch $@

.venv/.extra-%: $(INSTALLED)
	$(BIN)/pip install --quiet --editable ".[$*]"
	touch $@

$(BIN)/lmplz:
	bash .ci/install-kenlm $(BIN)

$(GCIDE):
	cd .venv && apt-get download dict-gcide && dpkg-deb -x dict-gcide_*.deb . && rm dict-gcide_*.deb
