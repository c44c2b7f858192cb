# make wheel   into $(BUILD)/

WHEEL_ENV := build/wheel-env

.PHONY: wheel
# Debugging information would double the wheel's size, and stack traces need only the symbols.
wheel: export CFLAGS := $(filter-out -g,$(CFLAGS))
wheel: $(WHEEL_ENV)/ready
	@rm -rf $(BUILD)/wheel
	@$(WHEEL_ENV)/tools/bin/python scripts/wheel/manylinux.py $(WHEEL_ENV) $(BUILD)

$(WHEEL_ENV)/ready: environment.yml scripts/wheel/build-env.sh
	@scripts/wheel/build-env.sh $(WHEEL_ENV) && touch $@
