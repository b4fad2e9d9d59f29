# Every target installs what it needs into $(VENV).
PYTHON ?= python3
VENV ?= .venv
TRAINER_PYTHON ?= python3.12
# Further requirements for `make test`, such as torch and torchdata.
WITH ?=
# The tests start hundreds of interpreters, each of which would compile the package again.
unexport PYTHONDONTWRITEBYTECODE
BIN := $(VENV)/bin
PYTEST := $(BIN)/python -m pytest -n 2 --dist loadfile --no-loadscope-reorder
TOUCH_JAX := arrays stream base/test_buffers.py loader/test_hosts.py loader/test_microbatches.py \
	$(addprefix integrations/test_,checkpoint.py trainer_layouts.py torch.py) \
	data/text/test_tokenized.py data/text/chat/test_tokens.py \
	"test_docs.py::test_the_examples_run[wrap-an-iterator-with_torch.py]" \
	"test_docs.py::test_the_examples_run[wrap-an-iterator-with_flax.py]"
TOUCH_PYARROW := loader/results/test_columns.py laws/test_every_format.py \
	data/formats/arrow/test_arrow.py \
	data/formats/arrow/test_arrow_files.py::test_one_table_from_every_writer_is_one_source

.PHONY: demo test test-programs test-jax test-pyarrow test-trainers lint docs generated bench soak compare dev

demo: $(VENV)/.demo
	$(BIN)/hostglobal launch --hosts 2 --devices 2 pipelines/digits.py

# Many tests wait for other processes, so a third worker keeps two cores busy.
test: dev
	$(PYTEST) -n 3 -m "not program" $(PYTEST_ARGS)

# The slow tests: the programs in pipelines/, slices of the fault campaigns, and long sweeps.
test-programs: dev
	$(PYTEST) -m program --dist worksteal $(PYTEST_ARGS)

# Only what another version of JAX or tokenizers could change, and what needs PyTorch or Flax.
test-jax: $(VENV)/.test-jax $(VENV)/oracles
	$(PYTEST) $(addprefix tests/,$(TOUCH_JAX)) $(PYTEST_ARGS)

# Parquet, Arrow and results on the oldest pyarrow that we allow.
test-pyarrow: dev $(VENV)/old-pyarrow
	PYTHONPATH=$(abspath $(VENV)/old-pyarrow) \
		$(PYTEST) $(addprefix tests/,$(TOUCH_PYARROW)) $(PYTEST_ARGS)

# Inside real trainers, which need Python 3.12. MAXTEXT and AXLEARN may name checkouts.
test-trainers:
	tests/trainers/run $(PYTEST_ARGS)

lint: dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# The site goes to build/site. A broken link fails it.
docs: dev
	$(BIN)/zensical build --clean --strict

# The files in the repository that are written from the code.
generated: dev
	$(BIN)/python -m tools.api_page
	$(BIN)/python -m tools.pictures > /dev/null
	$(BIN)/hostglobal schema > configs/schema.json

bench: dev
	$(BIN)/python -m benchmarks.speed $(BENCH_ARGS)

soak: dev
	$(BIN)/python -m benchmarks.reliability $(BENCH_ARGS)

# The README's comparison. Levanter needs Python 3.12 and an older datasets, so it lies apart.
compare: dev .venv-others/.done
	$(BIN)/python -m benchmarks.others hostglobal grain datasets
	.venv-others/bin/python -m benchmarks.others levanter zephon

.venv-others/.done:
	$(TRAINER_PYTHON) -m venv .venv-others
	.venv-others/bin/pip install --quiet uv
	.venv-others/bin/uv pip install --quiet --python .venv-others/bin/python --editable . \
		marin-levanter==0.2.227.dev40316220070 "zephon[parquet]==0.2.0"
	touch $@

dev: $(VENV)/.dev $(VENV)/oracles
	$(if $(WITH),$(BIN)/python -m pip install --quiet $(WITH))

$(VENV)/.demo $(VENV)/.dev $(VENV)/.test-jax: $(VENV)/.%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable ".[$*]" $(WITH)
	touch $@

# What the tests of chat templates compare with. It needs an older tokenizers, so it lies apart.
$(VENV)/oracles: | $(BIN)/python
	$(BIN)/python -m pip install --quiet --no-deps --target $@ "transformers==5.27.*" \
		"tokenizers==0.23.*" "trl==1.20.*" regex safetensors typer kernels
	$(BIN)/python -m pip install --quiet --no-warn-conflicts --target $@ "huggingface-hub==2.*"

# No later datasets works with this pyarrow, and other tests need a later one, so these lie apart.
$(VENV)/old-pyarrow: | $(BIN)/python
	$(BIN)/python -m pip install --quiet --no-deps --target $@ pyarrow==19.0.1 datasets==4.0.0 \
		dill==0.3.8 multiprocess==0.70.16

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)
