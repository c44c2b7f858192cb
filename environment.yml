# A compiler and the libraries, for building without root. accel-install(7) has the steps.
# `make wheel` builds in this too, so the sysroot is the oldest glibc that accel supports.
name: accel-build
channels:
  - conda-forge
  - nodefaults
dependencies:
  - sysroot_linux-64=2.28
  - gcc=13
  - gxx=13 # for nvcc
  - make
  - pkg-config
  - libuv
  - jansson
  - xxhash
  - elfutils
  - liblzma-devel # which libdw.pc asks for
  - libhwloc
  - libxml2=2.13.9=h2cb61b6_* # the build without ICU, whose 35 MB the wheel would have to carry
  - libsodium
  - yaml
  - openmpi=5.0.5 # later builds come without the headers of PMIx
  - openblas # for the examples
  - zlib
