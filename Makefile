PYTHON ?= python3
BIN := .venv/bin
PYTEST := $(BIN)/pytest -n 2 --dist loadfile

.PHONY: setup programs demo test test-all lint docs generate bench lock

setup: .venv/installed

# uv installs the pinned versions several times faster than pip does.
.venv/installed: requirements.lock pyproject.toml
	$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("edgemake needs Python 3.11 or later: make PYTHON=python3.11")'
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet "$$(grep '^uv==' requirements.lock)"
	$(BIN)/uv pip install --quiet --system-certs --python .venv --compile-bytecode -r requirements.lock
	$(BIN)/uv pip install --quiet --system-certs --python .venv --no-deps --editable .
	$(BIN)/python -m compileall -q pipeline
	touch $@

# What the tests need beside Python, as COMMAND:DEBIAN_PACKAGE. Where one cannot be installed,
# its tests are skipped and say how to get it; with CI=true they fail.
PROGRAMS := chromium:chromium chromedriver:chromium-driver qemu-aarch64:qemu-user espeak-ng:espeak-ng sox:sox ssh:openssh-client /usr/sbin/sshd:openssh-server adb:adb
MISSING = $(foreach p,$(PROGRAMS),$(if $(shell command -v $(firstword $(subst :, ,$(p)))),,$(lastword $(subst :, ,$(p)))))
APT = $(if $(filter 0,$(shell id -u)),,sudo -n) env DEBIAN_FRONTEND=noninteractive apt-get -qq

programs: setup
	@test -z "$(strip $(MISSING))" || { $(APT) update && $(APT) install -y $(MISSING) >/dev/null; } \
		|| echo "could not install $(strip $(MISSING)), so some tests will be skipped"
	@test -x .venv/tools/bin/weed || { command -v micromamba >/dev/null \
		&& micromamba create --quiet --yes --prefix "$(CURDIR)/.venv/tools" --channel conda-forge seaweedfs; } \
		|| echo "could not install SeaweedFS with micromamba, so moto will be the S3 server"

demo: setup
	$(BIN)/edgemake build smollm2
	$(BIN)/edgemake run artifacts/smollm2 --chat --prompt "What is the capital of France?"

test: programs
	$(PYTEST) -rs -m "not slow" --durations 15

test-all: PROGRAMS += npm:npm
test-all: programs
	@test -x .venv/tools/bin/qemu-execve-aarch64 \
		|| micromamba install --quiet --yes --prefix "$(CURDIR)/.venv/tools" --channel conda-forge qemu-execve-aarch64 \
		|| echo "could not install a qemu with SME2, so its tests will be skipped"
	$(PYTEST)

lint: setup
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache --no-logo

docs: setup
	NO_MKDOCS_2_WARNING=1 $(BIN)/mkdocs build --strict

# What is written from the code: the recipe's schema, the manual's lists, and its charts.
generate: setup
	$(BIN)/python -m edgemake.recipe.json_schema > docs/recipe.schema.json
	$(BIN)/python docs/tools/reference.py
	$(BIN)/python benchmarks/chart.py

bench: setup
	$(BIN)/python benchmarks/run.py

# Pins what pyproject.toml gained. Versions that are pinned already stay.
lock:
	$(BIN)/uv pip compile --quiet --system-certs pyproject.toml --all-extras --universal \
		--python-version 3.11 --no-header --no-annotate --output-file requirements.lock
