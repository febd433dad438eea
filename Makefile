PYTHON ?= python3
BIN := .venv/bin
# --group needs pip 25.1.
INSTALL := $(BIN)/python -m pip install --quiet --no-compile --constraint constraints.txt

.PHONY: demo test lint docs benchmarks workspaces

demo: .venv/.package
	$(BIN)/pyhf-neural run src/pyhf_neural/example/analysis.yml -o out/demo

# One thread per test process: small networks gain nothing from more.
test: lint docs
	OMP_NUM_THREADS=1 $(BIN)/pytest -n 2 --dist loadfile

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: .venv/.dev
	$(BIN)/sphinx-build --quiet --fail-on-warning --fresh-env docs out/manual

benchmarks: .venv/.dev
	$(INSTALL) --group benchmarks
	for study in reweighting unfolding unfolding_events spectra fits search commands; do $(BIN)/python benchmarks/$$study.py || exit 1; done

workspaces: demo
	cp out/demo/workspace_base.json workspaces/wh_base.json
	cp out/demo/patch.json workspaces/wh_generator_patch.json
	cp out/demo/workspace.json workspaces/wh.json
	cp out/demo/unfolded/workspace.json workspaces/wprime_unfolded.json
	$(BIN)/python examples/search/make_ntuples.py
	$(BIN)/pyhf-neural run examples/search/analysis.yml -o out/search
	cp out/search/workspace.json workspaces/zprime_search.json

.venv/.pip:
	$(PYTHON) -m venv .venv
	$(INSTALL) "pip>=25.1"
	touch $@

.venv/.package: .venv/.pip pyproject.toml constraints.txt
	$(INSTALL) --editable .
	touch $@

.venv/.dev: .venv/.pip pyproject.toml constraints.txt
	$(INSTALL) --editable ".[cabinetry,dask,hepdata,onnx,yoda]" --group dev
	touch $@ .venv/.package
