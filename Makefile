PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin
INSTALL = $(1)/bin/python -m pip install --quiet --disable-pip-version-check --no-compile
# Few of the installed modules are ever imported, so those compile at first use, and must be cached then.
unexport PYTHONDONTWRITEBYTECODE

AZURITE := azurite@3.35.0
ICU_SEPSIS := icu-sepsis==2.0.1
LEROBOT_BASE := python=3.12 pip 'pytorch=2.13.0=cpu*' 'torchvision=0.28.0=cpu*'
PLAYWRIGHT := playwright==1.66.1
PYSPARK := pyspark==4.1.4
SEAWEEDFS := seaweedfs=4.18
TERRAFORM_PROVIDER := terraform-provider-google=7.33.0
# Without Node there is no Azurite, and the Azure tests skip.
SERVERS := .tools/emulators/.installed $(if $(shell command -v npm),.tools/azurite/.$(AZURITE))

.PHONY: docs reference bench-loading bench-media demo test test-tools lint check test-browser test-peers test-faults test-floors test-scale test-templates bench bench-train bench-evaluate bench-scale bench-maintenance

demo: $(VENV)/.demo
	rm -rf demo
	$(BIN)/python examples/demo.py demo

test-tools: $(VENV)/.dev $(SERVERS)

test: test-tools
	$(BIN)/python -m pytest -q -n 2

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: $(VENV)/.dev
	$(BIN)/mkdocs build --strict

reference: $(VENV)/.dev
	$(BIN)/python -m docs.tools.reference

check: lint docs test

# It drives the Chromium on PATH, or the one that CHROMIUM names.
test-browser: $(VENV)/.dev .tools/playwright/.installed
	PYTHONPATH=.tools/playwright $(BIN)/python -m pytest -q -m browser tests/report

test-peers: $(VENV)/.dev .venv-peers/.installed .venv-d3rlpy/.installed .venv-lerobot/.installed .venv-spark/.installed .venv-tfds/.installed .tools/seaweedfs/.installed .tools/layouts/.installed
	$(BIN)/python -m pytest -q -m peers

test-faults: $(VENV)/.dev $(SERVERS)
	$(BIN)/python -m pytest -q -n 2 -m 'faults or campaign'

test-floors: .venv-floors/.installed $(SERVERS)
	.venv-floors/bin/python -m pytest -q -n 2 -m 'floors or not (peers or faults or scale or templates)' \
		tests/io/storage tests/e2e/test_notebook.py tests/e2e/test_hugging_face.py

test-scale: $(VENV)/.dev
	$(BIN)/python -m pytest -q -m scale -s

test-templates: $(VENV)/.dev .tools/emulators/.installed .venv-templates/.created .tools/terraform/.installed
	$(BIN)/python -m tests.e2e.templates.image

# BENCH takes parts and options, such as BENCH='write --task pong --only rollbeam,floor'.
bench: $(VENV)/.simulators .venv-peers/.installed .venv-d3rlpy/.scope-rl .tools/minari/.installed
	$(BIN)/python -m benchmarks.peers $(BENCH)

bench-train: $(VENV)/.dev .venv-peers/.installed
	$(BIN)/python -m benchmarks.learning.run

# PARTS picks some, such as PARTS='traps sepsis'.
PARTS ?= long_episodes traps coverage sepsis published cost memory ground_truth
bench-evaluate: $(VENV)/.dev .venv-d3rlpy/.scope-rl .tools/icu-sepsis/.installed
	for part in $(PARTS); do \
		OPENBLAS_NUM_THREADS=1 $(BIN)/python -m benchmarks.evaluation.$$part || exit 1; \
	done

bench-scale: $(VENV)/.simulators .tools/emulators/.installed
	OPENBLAS_NUM_THREADS=1 $(BIN)/python -m benchmarks.scale

bench-maintenance: $(VENV)/.dev
	OPENBLAS_NUM_THREADS=1 $(BIN)/python -m benchmarks.maintenance

bench-loading: $(VENV)/.simulators .tools/loaders/.installed
	OMP_NUM_THREADS=1 $(BIN)/python -m benchmarks.loading

bench-media: $(VENV)/.dev .venv-lerobot/.installed
	OMP_NUM_THREADS=1 $(BIN)/python -m benchmarks.media $(BENCH)

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.exit(0 if sys.version_info >= (3, 11) else "Rollbeam needs Python 3.11 or later: make PYTHON=python3.11")'
	$(PYTHON) -m venv $(VENV)

$(VENV)/.demo: pyproject.toml constraints.txt | $(BIN)/python
	$(call INSTALL,$(VENV)) -c constraints.txt -e '.[report]'
	touch $@

$(VENV)/.dev: pyproject.toml constraints.txt | $(BIN)/python
	$(call INSTALL,$(VENV)) -c constraints.txt -e '.[dev]'
	touch $@ $(VENV)/.demo

$(VENV)/.simulators: $(VENV)/.dev
	$(call INSTALL,$(VENV)) -c constraints.txt ale-py imageio mujoco opencv-python-headless
	touch $@

.venv-peers/.installed: tests/e2e/peers/requirements.txt
	$(PYTHON) -m venv .venv-peers
	$(call INSTALL,.venv-peers) -r tests/e2e/peers/requirements.txt
	touch $@

.venv-spark/.installed:
	@command -v java >/dev/null || { echo "make test-peers needs Java 17 or later, for Spark." >&2; exit 1; }
	$(PYTHON) -m venv .venv-spark
	$(call INSTALL,.venv-spark) $(PYSPARK)
	touch $@

.venv-tfds/.installed: tests/e2e/peers/requirements-tfds.txt
	$(PYTHON) -m venv .venv-tfds
	$(call INSTALL,.venv-tfds) -r $<
	touch $@

.venv-floors/.installed: tests/floors.txt pyproject.toml
	$(PYTHON) -m venv --clear .venv-floors
	$(call INSTALL,.venv-floors) -r tests/floors.txt -e '.[gcs,s3,azure]'
	touch $@

.venv-d3rlpy/.installed: tests/e2e/peers/requirements-d3rlpy.txt
	$(PYTHON) -m venv .venv-d3rlpy
	$(call INSTALL,.venv-d3rlpy) -r tests/e2e/peers/requirements-d3rlpy.txt
	touch $@

.venv-lerobot/.installed: tests/e2e/peers/requirements-lerobot.txt
	@command -v micromamba >/dev/null || { echo "make test-peers needs micromamba, for LeRobot's Python and torch." >&2; exit 1; }
	rm -rf .venv-lerobot
	micromamba create --quiet --yes --prefix $(CURDIR)/.venv-lerobot --override-channels -c conda-forge $(LEROBOT_BASE)
	$(call INSTALL,.venv-lerobot) -r $<
	touch $@

.venv-d3rlpy/.scope-rl: tests/e2e/peers/requirements-scope-rl.txt .venv-d3rlpy/.installed
	$(call INSTALL,.venv-d3rlpy) -r $<
	touch $@

.tools/minari/.installed: tests/e2e/peers/requirements-minari.txt | $(BIN)/python
	rm -rf .tools/minari
	$(call INSTALL,$(VENV)) --no-deps --target .tools/minari -r $<
	touch $@

.tools/layouts/.installed: tests/e2e/peers/requirements-layouts.txt | $(BIN)/python
	rm -rf .tools/layouts
	$(call INSTALL,$(VENV)) --no-deps --target .tools/layouts -r $<
	touch $@

.tools/loaders/.installed: benchmarks/loading-requirements.txt | $(BIN)/python
	rm -rf .tools/loaders
	$(call INSTALL,$(VENV)) --no-deps --target .tools/loaders -r $<
	touch $@

.tools/playwright/.installed: | $(BIN)/python
	rm -rf .tools/playwright
	$(call INSTALL,$(VENV)) --target .tools/playwright $(PLAYWRIGHT)
	touch $@

# Only its data is read, so it needs none of its dependencies.
.tools/icu-sepsis/.installed: | $(BIN)/python
	$(call INSTALL,$(VENV)) --no-deps --upgrade --target .tools/icu-sepsis $(ICU_SEPSIS)
	touch $@

# Empty: the tests fill it by the Dockerfile's own steps.
.venv-templates/.created: templates/Dockerfile pyproject.toml constraints.txt
	$(PYTHON) -m venv --clear .venv-templates
	touch $@

.tools/terraform/.installed:
	@command -v micromamba >/dev/null || { echo "make test-templates needs micromamba, for Terraform's provider." >&2; exit 1; }
	rm -rf .tools/terraform
	micromamba create --quiet --yes --prefix $(CURDIR)/.tools/terraform --override-channels -c conda-forge $(TERRAFORM_PROVIDER)
	touch $@

.tools/emulators/.installed: tests/servers/requirements.txt
	$(PYTHON) -m venv .tools/emulators
	$(call INSTALL,.tools/emulators) -r tests/servers/requirements.txt
	touch $@

.tools/azurite/.$(AZURITE):
	mkdir -p .tools/azurite
	npm install --prefix .tools/azurite --ignore-scripts --no-package-lock --no-audit --no-fund \
		--no-update-notifier --loglevel=error $(AZURITE)
	touch $@

.tools/seaweedfs/.installed:
	@command -v micromamba >/dev/null || { echo "make test-peers needs micromamba, to install SeaweedFS." >&2; exit 1; }
	rm -rf .tools/seaweedfs
	micromamba create --quiet --yes --prefix $(CURDIR)/.tools/seaweedfs --override-channels -c conda-forge $(SEAWEEDFS)
	touch $@
