# `accelerate launch` imports DeepSpeed before it starts a job of that kind. It gets a folder of its
# own, since in the environment it would slow every other test's start.

DEEPSPEED := $(TORCH_ENV)/deepspeed/ready
test-torch environments: $(DEEPSPEED)

# Its other needs are named here, since pip would fetch a second PyTorch for such a folder.
$(DEEPSPEED): PIP = $(TORCH_ENV)/bin/python -m pip install -q --target $(@D)
$(DEEPSPEED): tests/torch/deepspeed.mk $(TORCH_ENV)/ready
	@echo "Installing DeepSpeed into $(@D)"
	@rm -rf $(@D)
	@$(PIP) einops hjson msgpack py-cpuinfo pydantic
	@$(PIP) --no-deps --no-build-isolation deepspeed==0.20.4 && touch $@
