PYTHON ?= python3
PIP_INSTALL = -m pip install --quiet --disable-pip-version-check --no-compile --constraint constraints.txt
# Packages are compiled on first import, and every later process would otherwise do that again.
unexport PYTHONDONTWRITEBYTECODE
PYTEST = .venv/bin/pytest --numprocesses auto --maxprocesses 4 --dist loadfile
# The tests' models are so small that compiling them takes longer than running them.
QUICKLY = JAX_DISABLE_MOST_OPTIMIZATIONS=1 XLA_FLAGS="$$(.venv/bin/python -m tests.support.compiling)"

.PHONY: setup demo test test-slow test-demo peers lint

# EXTRA=cuda, cuda12 or tpu adds JAX's support for that accelerator.
setup: .venv/.ready
	$(if $(EXTRA),.venv/bin/python $(PIP_INSTALL) --editable '.[$(EXTRA)]')

demo: .venv/.ready
	.venv/bin/lbm demo

test: .venv/.ready-dev
	$(QUICKLY) $(PYTEST)

# Whole toy runs. Then the closed-loop learning check, several processes, faults, Slurm, installation, pages and TensorFlow.
test-slow: .venv/.ready-dev peers
	$(QUICKLY) $(PYTEST) -m integration
	LBM_TEST_TENSORFLOW=build/tensorflow/bin/python LBM_TEST_SKYPILOT=build/skypilot/bin/python \
	  LBM_TEST_JOBSET=build/jobset \
	  LBM_TEST_IWER=build/iwer/node_modules/iwer/build/iwer.js $(PYTEST) --no-loadscope-reorder -m slow

# The whole demo, and the fine-tuning page and openpi's client on its policy. Run it after a change to a recipe.
test-demo: .venv/.ready-dev build/openpi/.ready
	LBM_TEST_OPENPI=build/openpi .venv/bin/pytest -m demo

# Other projects that the slow tests check ours against.
peers: build/jobset/.ready build/tensorflow/.ready build/skypilot/.ready build/iwer/.ready

lint: .venv/.ready-dev
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/mypy
	.venv/bin/lint-imports
	shellcheck launch/*.sh .ci/run

.venv/.ready: pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "lbm-jax needs Python 3.11 or newer. Run: make PYTHON=python3.11 ...")'
	test -x .venv/bin/pip || $(PYTHON) -m venv .venv
	.venv/bin/python $(PIP_INSTALL) --editable .
	@touch $@

.venv/.ready-dev: .venv/.ready
	.venv/bin/python $(PIP_INSTALL) --editable '.[dev]'
	@touch $@

# An environment of its own, so that the other tests show that nothing needs TensorFlow.
build/tensorflow/.ready: constraints.txt
	$(PYTHON) -m venv --clear build/tensorflow
	build/tensorflow/bin/python $(PIP_INSTALL) tensorflow-cpu tensorflow-datasets importlib-resources
	@touch $@

# Without its pin of NumPy, so that it can run beside the simulator.
build/openpi/.ready: .venv/.ready-dev
	.venv/bin/python $(PIP_INSTALL) --no-deps --upgrade --target build/openpi openpi-client==0.1.2
	@touch $@

# For benchmarks/claims. Without its pin of MuJoCo, so that it can run beside the policy.
build/metaworld/.ready: | .venv/.ready-dev
	.venv/bin/python $(PIP_INSTALL) --no-deps --upgrade --target build/metaworld metaworld==3.1.2 imageio==2.39.0
	@touch $@

# Models that were generated from the OpenAPI schemas of JobSet and Kubernetes.
build/jobset/.ready: .venv/.ready-dev
	.venv/bin/python $(PIP_INSTALL) --no-deps --upgrade --target build/jobset kubeflow-trainer-api==2.3.0
	@touch $@

# An emulated WebXR headset.
build/iwer/.ready:
	npm install --silent --prefix build/iwer --ignore-scripts --no-audit --no-fund --no-update-notifier iwer@2.5.0
	@touch $@

# Its pins disagree with ours.
build/skypilot/.ready:
	$(PYTHON) -m venv --clear build/skypilot
	build/skypilot/bin/python -m pip install --quiet --disable-pip-version-check --no-compile skypilot==0.14.1
	@touch $@
