# The HTML report of accel-ctl, loaded in headless Chromium.

.PHONY: test-browser

test-browser:
	@scripts/packages.sh install build test browser
	@$(SUBMAKE) all $(BUILD)/tests/curves $(BUILD)/tests/mishap $(VENV)/ready
	BUILD='$(BUILD)' $(VENV)/bin/python -m pytest tests/browser $(PYTEST_FLAGS)

# The report's arithmetic needs no browser, and is among the unit tests.
$(BUILD)/tests/unit: $(call objects,$(addprefix launcher/commands/ctl/,axis.c series.c))
