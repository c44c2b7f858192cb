# Installing, and using what is installed. Needs root, but changes nothing outside its own mounts.

OLD_LIBRARIES := build/old-libraries
INSTALL_ENVS := $(WHEEL_ENV)/ready $(OLD_LIBRARIES)/ready

.PHONY: test-install
test-install:
	@scripts/packages.sh install build test mpi man deb consumers
	@$(MAKE) --no-print-directory $(VENV)/ready $(TORCH_ENV)/ready $(INSTALL_ENVS)
	TORCH_ENV='$(TORCH_ENV)' $(VENV)/bin/python -m pytest tests/install -n $(JOBS) --dist loadfile $(PYTEST_FLAGS)

$(OLD_LIBRARIES)/ready: tests/install/old-libraries.sh
	@$< $(OLD_LIBRARIES) && touch $@
