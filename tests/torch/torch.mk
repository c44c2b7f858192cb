# PyTorch programs: unchanged under the launcher, managed, and on the Python package.

MANAGED_ENVS := $(TORCH_ENV)/oldest/ready $(TORCH_ENV)/newest/ready

.PHONY: test-torch mypy
test-torch:
	@scripts/packages.sh install build test mpi
	@$(SUBMAKE) all $(TEST_WORKERS) $(VENV)/ready $(TORCH_ENV)/ready $(MANAGED_ENVS)
	@$(MAKE) --no-print-directory mypy
	@$(TORCH_ENV)/bin/python -m compileall -q --invalidation-mode checked-hash runtime/python/accel
	BUILD='$(BUILD)' TORCH_ENV='$(TORCH_ENV)' $(VENV)/bin/python -m pytest tests/torch -n $(JOBS) $(PYTEST_FLAGS)

mypy: $(TORCH_ENV)/ready
	$(TORCH_ENV)/bin/python -m mypy --config-file runtime/python/pyproject.toml \
		--cache-dir $(BUILD)/mypy runtime/python/accel $(wildcard examples/*.py launcher/python/*.py scripts/wheel/*.py)

$(TORCH_ENV)/ready: scripts/torch-env.sh
	@scripts/torch-env.sh $(TORCH_ENV) && touch $@

$(MANAGED_ENVS): $(TORCH_ENV)/%/ready: tests/torch/managed/%.txt scripts/managed-env.sh $(TORCH_ENV)/ready
	@scripts/managed-env.sh $(TORCH_ENV) $* && touch $@

# --verify on every example and managed script, which does not fit into CI.
.PHONY: test-verify
test-verify: all $(TORCH_ENV)/ready $(MANAGED_ENVS) $(VENV)/ready
	VERIFIES_IN_FULL=1 BUILD='$(BUILD)' TORCH_ENV='$(TORCH_ENV)' $(VENV)/bin/python -m pytest \
		tests/torch -m verifies -n $(JOBS) $(PYTEST_FLAGS)
