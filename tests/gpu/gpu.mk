# make test-standins   the GPU code, against stand-ins for NVIDIA's libraries; needs the toolkit
# make test-gpu        the same checks, but for injected faults, on real GPUs; with
#                      TORCH_ENV=DIR, an environment whose PyTorch has CUDA, the package's too

STANDINS := $(BUILD)/tests/standins
NVML_HEADER := build/nvml/nvidia/cu13/include
GPU_PROGRAMS = all $(VENV)/ready $(BUILD)/tests/gpu/mirror $(BUILD)/tests/exchange

.PHONY: test-standins test-gpu gpu-programs standin-programs needs-cuda
needs-cuda:
	@test -n '$(CUDA)' || { echo "This needs the CUDA toolkit, with nvcc in PATH, and NCCL." >&2; exit 1; }

gpu-programs: needs-cuda all $(BUILD)/tests/gpu/mirror $(BUILD)/tests/exchange

standin-programs: needs-cuda $(GPU_PROGRAMS) $(STANDINS)/train-cuda.bin \
	$(addprefix $(STANDINS)/,libcuda.so.1 libnccl.so.2 libnvidia-ml.so.1)

test-standins:
	@scripts/packages.sh install build data test
	@$(SUBMAKE) standin-programs
	BUILD='$(BUILD)' CUDA='$(CUDA)' $(VENV)/bin/python -m pytest tests/gpu -n $(JOBS) $(PYTEST_FLAGS)

test-gpu: needs-cuda
	@scripts/packages.sh install build data test
	@$(SUBMAKE) $(GPU_PROGRAMS)
	nvidia-smi -L
	BUILD='$(BUILD)' REAL_GPU=1 TORCH_ENV='$(TORCH_ENV)' $(VENV)/bin/python -m pytest $(PYTEST_FLAGS) \
		tests/gpu/test_training.py tests/gpu/test_real_cards.py \
		$$($(TORCH_ENV)/bin/python -c 'import torch; assert torch.cuda.is_available()' 2>/dev/null && \
			echo tests/torch/test_cuda.py || echo "$(TORCH_ENV) has no PyTorch for CUDA, so its tests are left out" >&2)

$(BUILD)/tests/gpu/mirror: $(call objects,tests/gpu/mirror.c runtime/math/convert.c) $(TRAINER_INPUTS)
	@mkdir -p $(@D)
	@$(LINK) $(filter %.o,$^) $(subst /../,/../../,$(TRAINER_LIBS)) -L$(CUDA)/lib64/stubs -lcuda

# Not every toolkit has this header.
$(NVML_HEADER)/nvml.h: | $(VENV)/ready
	@$(VENV)/bin/python -m pip install -q --no-deps --target build/nvml 'nvidia-nvml-dev==13.*'

STANDIN_OBJECTS := $(BUILD)/obj/tests/gpu/standins
$(STANDIN_OBJECTS)/%.o: EXTRA_CFLAGS := -Wno-unused-parameter -Wno-missing-prototypes \
	-isystem $(NVML_HEADER)
$(STANDIN_OBJECTS)/nvml.o: $(NVML_HEADER)/nvml.h
$(STANDINS)/libcuda.so.1: $(STANDIN_OBJECTS)/cuda.o
$(STANDINS)/libnccl.so.2: $(STANDIN_OBJECTS)/nccl.o $(STANDINS)/libcuda.so.1
$(STANDINS)/libnvidia-ml.so.1: $(STANDIN_OBJECTS)/nvml.o $(call objects,config/base/files.c config/base/buffer.c)
$(STANDINS)/lib%:
	@mkdir -p $(@D)
	@$(LINK) -shared $^ -Wl,-soname,$(@F),-Bsymbolic

$(STANDINS)/train-cuda.bin: examples/cuda/train.cu $(wildcard examples/cuda/*.cuh tests/gpu/standins/include/*) \
		$(MNIST_PARTS) $(TRAINER_INPUTS) $(STANDINS)/libcuda.so.1
	@$(CXX) -std=c++20 -O2 $(SANITIZER) -I. -Iruntime/include -Itests/gpu/standins/include $(INCLUDES) -o $@ -xc++ $< -xnone \
		$(filter %.o %.1,$^) $(subst /../,/../../,$(TRAINER_LIBS)) $(call libraries,openblas zlib libxxhash)
