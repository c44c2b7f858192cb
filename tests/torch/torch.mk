# PyTorch programs: unchanged under the launcher, and on the Python package.

.PHONY: test-torch
test-torch:
	@scripts/packages.sh install build test
	@$(SUBMAKE) all $(TEST_WORKERS) $(VENV)/ready $(TORCH_ENV)/ready
	$(TORCH_ENV)/bin/python -m mypy --config-file runtime/python/pyproject.toml \
		--cache-dir $(BUILD)/mypy runtime/python/accel $(wildcard examples/*.py)
	BUILD='$(BUILD)' TORCH_ENV='$(TORCH_ENV)' $(VENV)/bin/python -m pytest tests/torch -n $(JOBS) $(PYTEST_FLAGS)

$(TORCH_ENV)/ready: scripts/torch-env.sh
	@scripts/torch-env.sh $(TORCH_ENV) && touch $@
