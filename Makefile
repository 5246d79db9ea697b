# Each target makes the virtual environment that it needs.
PYTHON ?= python3
# Without cached bytecode, every worker process compiles the package anew.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-jobs lint format docs test-slow simulate soak bench docker-demo clean

demo: .venv-demo/ready
	.venv-demo/bin/img2shards demo

# These start whole jobs by the hundred, and take as long as all the other tests.
JOB_TESTS = tests/downloader tests/curate

test: .venv/ready
	.venv/bin/pytest -q -n 4 $(addprefix --ignore=,$(JOB_TESTS))

test-jobs: .venv/ready
	.venv/bin/pytest -q -n 4 $(JOB_TESTS)

lint: .venv/ready
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/mypy
	.venv/bin/lint-imports

format: .venv/ready
	.venv/bin/ruff check --fix-only .
	.venv/bin/ruff format .

docs: .venv/ready
	.venv/bin/python -m img2shards.cli.reference docs

# torch, Ray, Spark, S3, packaging, the long fault runs, and img2dataset. SLOW=tests/slow/test_s3.py picks one.
SLOW ?= tests/slow
test-slow: .venv-slow/ready .venv-img2dataset/ready .venv-petastorm/ready .venv-open-clip/ready
	.venv-slow/bin/pytest -q -n 2 --dist loadfile --timeout 900 $(SLOW)

# Hundreds of random networks, in simulated time. WORLDS=200 is quicker.
WORLDS ?= 600
simulate: .venv/ready
	.venv/bin/python -m tests.fetch.simulator --worlds $(WORLDS)

soak: .venv/ready
	.venv/bin/python -m tests.soak

bench: .venv-bench/ready .venv-img2dataset/ready .venv-daft/ready .venv-cleanvision/ready
	.venv-bench/bin/python -m benchmarks $(BENCH)

docker-demo:
	sh docker/demo.sh

clean:
	rm -rf .venv .venv-* .cache demo-shards

.venv/ready: PACKAGES = -e ".[test,lint]"
.venv-demo/ready: PACKAGES = -e .
.venv-bench/ready: PACKAGES = -e . psutil py-spy trustme
.venv-slow/ready: PACKAGES = -e ".[test-slow]"
.venv-img2dataset/ready: PACKAGES = img2dataset==1.47.0
.venv-petastorm/ready: PACKAGES = petastorm==0.13.1 pyarrow==14.0.2 "numpy<2" "pandas<2.2" "setuptools<80"
# open_clip trains only with an older webdataset, which its test puts first on the path.
.venv-open-clip/ready: PACKAGES = --no-deps webdataset==0.2.86
.venv-daft/ready: PACKAGES = daft pillow numpy
.venv-cleanvision/ready: PACKAGES = cleanvision==0.3.7

%/ready: pyproject.toml
	$(PYTHON) -m venv $*
	$*/bin/pip install -q $(PACKAGES)
	touch $@
