# make             build; installs nothing
# make demo        install what is missing, build, and train on two workers
# make test        likewise, then run the tests
# man/accel-hacking.7.md lists the other targets.

BUILD ?= build
CFLAGS ?= -O3 -g
WERROR ?= -Werror
# A list for -fsanitize=, given with a BUILD folder of its own.
SANITIZE ?=

WARNINGS := -Wall -Wextra -Wpedantic -Wconversion -Wshadow -Wstrict-prototypes \
	-Wmissing-prototypes -Wformat=2 -Wundef -Wvla $(WERROR)
LANGUAGE := -std=c11 -D_GNU_SOURCE -I. -Iruntime/include -pthread -fopenmp-simd
# After CFLAGS, so that nothing there can change a sum's bits.
ARITHMETIC := -fno-fast-math -ffp-contract=off -fno-math-errno -fno-trapping-math
SANITIZER := $(if $(SANITIZE),-fsanitize=$(SANITIZE) -fno-sanitize-recover=all -fno-omit-frame-pointer)
include scripts/features.mk
INCLUDES := $(call search,$(patsubst -I%,%,$(shell $(PKG_CONFIG) --cflags-only-I 2>/dev/null \
	libuv jansson libxxhash libdw libsodium hwloc yaml-0.1 $(EXAMPLE_PACKAGES) $(MPI_PACKAGES)))) \
	$(CUDA_FLAGS)
libraries = $(shell $(PKG_CONFIG) --libs $(1)) -lm -ldl
LINK = $(CC) $(CFLAGS) $(SANITIZER) $(LDFLAGS) -pthread -Wl,--as-needed,--build-id -o $@
JOBS := $(shell nproc)
SUBMAKE = $(MAKE) --no-print-directory -j$(JOBS)

objects = $(patsubst %.c,$(BUILD)/obj/%.o,$(1))
INJECT := $(call objects,runtime/preload/inject.c)
CONFIG := $(call objects,$(wildcard config/*.c config/*/*.c))
CUDA_SOURCES := $(wildcard runtime/device/cuda/*.c runtime/comm/nccl/*.c)
RUNTIME := $(filter-out $(INJECT),$(call objects,$(filter-out runtime/self_test/% $(if $(CUDA),%/absent.c), \
	$(wildcard runtime/*/*.c runtime/comm/mpi/*.c)))) \
	$(if $(CUDA),$(call objects,$(CUDA_SOURCES)) $(BUILD)/obj/kernel.o)
# All of accel-launch but its main, for accel-config and the tests too.
LAUNCHER := $(call objects,$(filter-out %/main.c,$(wildcard launcher/*/*.c launcher/plan/*/*.c \
	launcher/system/*/*.c launcher/commands/launch/*.c)))
# All that the launcher takes from the runtime.
SHARED := $(call objects,runtime/protocol/board.c runtime/protocol/protocol.c runtime/protocol/run_folder.c \
	runtime/store/fence.c)
EXAMPLE_COMMON := $(call objects,$(wildcard examples/common/*.c))

LIBRARY := $(BUILD)/lib/libaccel.so
COMMANDS := $(addprefix $(BUILD)/bin/accel-,launch config ctl)
HELPERS := $(addprefix $(BUILD)/libexec/accel/,accel-stack accel-self-test hwloc.so \
	$(patsubst launcher/%,%,$(wildcard launcher/python/*.py)) $(if $(MPI_PACKAGES),mpi.so pmix.so))
EXAMPLES := $(if $(EXAMPLE_PACKAGES),$(addprefix $(BUILD)/examples/,train.bin lm.bin \
	$(if $(CUDA),$(if $(SANITIZE),,train-cuda.bin))))

.PHONY: all features demo man clean packages always
.DELETE_ON_ERROR:
.SECONDARY:

all: $(COMMANDS) $(HELPERS) $(LIBRARY) $(EXAMPLES)
	@printf '%s\n' $(FEATURES) $(if $(EXAMPLES),,$(NO_EXAMPLES))

features:
	@printf '%s\n' $(FEATURES)

packages:
	@CC='$(CC)' scripts/packages.sh check core

demo:
	@scripts/packages.sh install build data
	@$(SUBMAKE) all
	$(BUILD)/bin/accel-launch --cpu -n 2 $(BUILD)/examples/train.bin

man:
	@scripts/packages.sh install man
	@mkdir -p $(BUILD)/man
	@for source in man/*.md; do page=$$(basename "$$source" .md); \
		lowdown -s -Tman -M "title=$${page%.*}" -M "section=$${page##*.}" \
			-o "$(BUILD)/man/$$page" "$$source" || exit; done

clean:
	rm -rf $(BUILD)

$(BUILD)/obj/%.o: %.c Makefile scripts/features.mk | packages
	@mkdir -p $(@D)
	@echo "CC $<"
	@$(CC) $(LANGUAGE) $(INCLUDES) $(WARNINGS) $(CPPFLAGS) $(CFLAGS) $(ARITHMETIC) $(SANITIZER) \
		$(EXTRA_CFLAGS) -fPIC -fno-semantic-interposition -MMD -MP -c $< -o $@

$(CUDA_CHOICE): CHOICE := $(CUDA)
$(NCCL_CHOICE): CHOICE := $(NCCL)
$(CUDA_CHOICE) $(NCCL_CHOICE): always
	@mkdir -p $(@D)
	@echo '$(CHOICE)' | cmp -s - $@ || echo '$(CHOICE)' >$@
$(call objects,$(wildcard runtime/comm/nccl/*.c)): $(NCCL_CHOICE)
$(call objects,$(CUDA_SOURCES) $(wildcard runtime/*/absent.c)) $(BUILD)/obj/runtime/device/cuda/kernel.ptx \
	$(BUILD)/obj/examples/cuda/train.o: $(CUDA_CHOICE)

# As PTX, which the driver compiles for whichever GPU it has. A driver refuses PTX whose version is
# newer than its own, so ours claims the oldest that has its instructions, and ptxas checks the claim.
NVCC = $(CUDA)/bin/nvcc -I. -Iruntime/include $(if $(WERROR),-Werror all-warnings) -MMD -MP
$(BUILD)/obj/runtime/device/cuda/kernel.ptx: runtime/device/cuda/kernel.cu Makefile
	@mkdir -p $(@D)
	@echo "NVCC $<"
	@$(NVCC) -fmad=false -ptx $< -o $@
	@sed -i -e 's/^\.version .*/.version 6.0/' -e 's/^\.target .*/.target sm_70/' $@
	@$(CUDA)/bin/ptxas -o /dev/null $@

$(BUILD)/obj/kernel.o: $(BUILD)/obj/runtime/device/cuda/kernel.ptx
	@{ echo 'const char gpu_kernel_ptx[] ='; sed 's/[\"]/\\&/g; s/.*/"&\\n"/' $<; echo ';'; } | \
		$(CC) -fPIC -xc -c - -o $@

ifeq ($(SANITIZE),)
# Never unloaded, since it leaves signal and fork handlers behind.
$(LIBRARY).0: $(RUNTIME) $(INJECT) $(CONFIG) runtime/exports.map
	@mkdir -p $(@D)
	@$(LINK) -shared $(filter %.o,$^) $(call libraries,jansson) \
		-Wl,-soname,$(@F),--version-script=runtime/exports.map,-z,defs,-z,nodelete
TRAINER_INPUTS := $(LIBRARY)
TRAINER_LIBS = -L$(BUILD)/lib -laccel -Wl,-rpath,'$$ORIGIN/../lib' -lm
else
# A sanitized preload would kill plain programs, so the plain library is the one injected, and
# trainers get the sanitized runtime linked in.
$(LIBRARY).0: build/lib/libaccel.so.0
	@mkdir -p $(@D)
	@cp $< $@
TRAINER_INPUTS := $(RUNTIME) $(CONFIG)
TRAINER_LIBS = $(call libraries,jansson)
endif

$(LIBRARY): $(LIBRARY).0
	@ln -sf $(<F) $@

$(BUILD)/bin/accel-launch: $(call objects,launcher/commands/launch/main.c) $(LAUNCHER) $(SHARED) $(CONFIG)
	@mkdir -p $(@D)
	@$(LINK) $^ $(call libraries,libuv jansson libsodium)

$(BUILD)/bin/accel-config: $(call objects,$(wildcard launcher/commands/config/*.c)) $(LAUNCHER) $(SHARED) $(CONFIG)
	@mkdir -p $(@D)
	@$(LINK) $^ $(call libraries,libuv jansson libsodium yaml-0.1)

$(BUILD)/bin/accel-ctl: $(call objects,$(wildcard launcher/commands/ctl/*.c config/base/*.c) launcher/base/support.c \
		launcher/system/mailbox.c runtime/protocol/board.c runtime/protocol/run_folder.c \
		$(addprefix runtime/store/,evidence.c fence.c latest.c layout.c listing.c manifest.c metrics_lines.c parts.c reader.c safetensors.c))
	@mkdir -p $(@D)
	@$(LINK) $^ $(call libraries,jansson)

$(BUILD)/libexec/accel/accel-self-test: $(call objects,$(wildcard runtime/self_test/*.c)) $(RUNTIME) $(CONFIG)
	@mkdir -p $(@D)
	@$(LINK) $^ $(call libraries,jansson)

$(BUILD)/libexec/accel/python/%: launcher/python/%
	@mkdir -p $(@D)
	@cp $< $@

$(BUILD)/libexec/accel/mpi.so: $(call objects,runtime/comm/mpi/plugin/mpi.c)
	@mkdir -p $(@D)
	@$(LINK) -shared $^ $(call libraries,ompi-c)

$(BUILD)/libexec/accel/pmix.so: $(call objects,$(wildcard launcher/system/mpi/plugin/*.c) config/base/fault.c config/base/buffer.c)
	@mkdir -p $(@D)
	@$(LINK) -shared $^ $(call libraries,pmix) -Wl,--version-script=runtime/exports.map

$(BUILD)/libexec/accel/hwloc.so: $(call objects,launcher/system/gpu/plugin/hwloc.c)
	@mkdir -p $(@D)
	@$(LINK) -shared $^ $(call libraries,hwloc)

$(BUILD)/libexec/accel/accel-stack: $(call objects,$(wildcard launcher/commands/stack/*.c) config/base/files.c config/base/buffer.c)
	@mkdir -p $(@D)
	@$(LINK) $^ $(call libraries,libdw)

$(BUILD)/examples/train.bin: $(call objects,$(wildcard examples/mnist/*.c))
$(BUILD)/examples/lm.bin: $(call objects,$(wildcard examples/lm/*.c))
$(BUILD)/examples/%.bin: $(EXAMPLE_COMMON) $(TRAINER_INPUTS)
	@mkdir -p $(@D)
	@$(LINK) $(filter %.o,$^) $(TRAINER_LIBS) $(call libraries,openblas zlib libxxhash)

$(BUILD)/obj/examples/cuda/train.o: examples/cuda/train.cu Makefile | packages
	@mkdir -p $(@D)
	@echo "NVCC $<"
	@$(NVCC) -O2 -std=c++20 -Xcompiler -fPIC -c $< -o $@

MNIST_PARTS := $(EXAMPLE_COMMON) $(call objects,$(filter-out %/train.c,$(wildcard examples/mnist/*.c)))
$(BUILD)/examples/train-cuda.bin: $(BUILD)/obj/examples/cuda/train.o $(MNIST_PARTS) $(TRAINER_INPUTS)
	@mkdir -p $(@D)
	@$(LINK) $(filter %.o,$^) $(TRAINER_LIBS) $(call libraries,openblas zlib libxxhash) \
		-L$(CUDA)/lib64 -Wl,-rpath,$(CUDA)/lib64 -lcublas -lcudart_static -lstdc++ -lrt -ldl

include scripts/install/install.mk
include scripts/wheel/wheel.mk
include tests/tests.mk
-include $(wildcard $(BUILD)/obj/*/*.d $(BUILD)/obj/*/*/*.d $(BUILD)/obj/*/*/*/*.d $(BUILD)/obj/*/*/*/*/*.d)
