# uv finds or downloads the Python of .python-version, and installs the versions in uv.lock.
VENV ?= .venv
BIN = $(VENV)/bin
UV ?= $(or $(shell command -v uv),.venv-uv/bin/uv)

.PHONY: demo test lint docs notebooks pretrained-notebooks bench gpu-report quality package

demo: $(VENV)/.demo
	$(BIN)/python -m examples.demo $(ARGS)

test: $(VENV)/.test
	$(BIN)/pytest -q -n auto --maxprocesses 8 --dist loadfile

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

# Writes build/site/index.html. A broken link or a malformed docstring fails the build. `--strict`
# ignores the warnings of griffe, the docstring parser, so `grep` checks for those.
docs: $(VENV)/.docs
	rm -rf build/site-sources && mkdir -p build/site-sources
	cp -R README.md CHANGELOG.md LICENSE docs examples notebooks build/site-sources
	PATH="$(abspath $(BIN)):$$PATH" zensical build --strict --clean 2> build/site.log \
		|| { cat build/site.log; exit 1; }
	! grep '^griffe:' build/site.log

# Each notebook is a target, so that `--jobs` runs several at once. The new outputs go to
# build/notebooks, or with `SAVE=--inplace` into the notebooks themselves.
NOTEBOOKS = $(wildcard notebooks/*.ipynb)
EXECUTE = PATH="$(abspath $(BIN)):$$PATH" jupyter-nbconvert --to notebook --execute \
	--Exporter.preprocessors=nbconvert.preprocessors.CoalesceStreamsPreprocessor \
	--ExecutePreprocessor.record_timing=False --log-level WARN \
	$(or $(SAVE),--output-dir build/notebooks)

.PHONY: $(NOTEBOOKS)
notebooks: $(NOTEBOOKS)
$(NOTEBOOKS): $(VENV)/.dev
	$(EXECUTE) $@

# These download a model from Hugging Face, so `.ci/run` does not run them.
pretrained-notebooks: $(VENV)/.pretrained
	$(EXECUTE) notebooks/pretrained/*.ipynb

# With an NVIDIA GPU, `bench` and `quality` use a separate environment that has JAX's CUDA build.
# `ARGS` is passed to the benchmark, as in `make bench ARGS="--case adamw"`.
HAS_GPU = $(shell nvidia-smi -L 2>/dev/null | grep -m1 -o '^GPU')
bench quality: VENV := $(if $(HAS_GPU),.venv-cuda,$(VENV))
CUDA_STAMP = $(if $(HAS_GPU),$(VENV)/.cuda)

bench:
	$(MAKE) VENV=$(VENV) $(VENV)/.test $(CUDA_STAMP)
	$(BIN)/python -m benchmarks.speed $(ARGS)
	$(BIN)/python -m benchmarks.whole_step

# Needs no GPU. JAX's CUDA plugin gets an environment of its own, so that nothing else loads it.
gpu-report: VENV = .venv-gpu
gpu-report:
	$(MAKE) VENV=$(VENV) $(VENV)/.gpu-report
	JAX_PLATFORMS=cpu $(BIN)/python -m benchmarks.gpu $(ARGS)

quality:
	$(MAKE) VENV=$(VENV) $(VENV)/.quality $(CUDA_STAMP)
	$(BIN)/python -m benchmarks.quality --fresh $(ARGS)

package: | $(UV)
	.ci/check_package $(abspath $(UV))

.venv-uv/bin/uv:
	python3 -m venv .venv-uv
	.venv-uv/bin/pip install -q uv

# One stamp file for each dependency group of pyproject.toml.
$(VENV)/.%: pyproject.toml uv.lock | $(UV)
	UV_PROJECT_ENVIRONMENT=$(VENV) $(UV) sync -q --frozen --inexact --no-default-groups --group $*
	touch $@
