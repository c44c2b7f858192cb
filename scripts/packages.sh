#!/bin/sh
# The Debian and Ubuntu packages that each kind of work needs.
#   packages.sh missing SET...   print the names of what is missing
#   packages.sh check SET...     name what is missing, and fail; installs nothing
#   packages.sh install SET...   say what is missing, then install it
# The sets are core, build (which adds what the examples need),
# data, test, browser, mpi, cluster, compat, lint, fuzz, bench, man, deb and consumers.
set -eu
# conda-forge's pkg-config would look under PREFIX, which here is where to install.
unset PREFIX

# Each line is a package, then a command that succeeds if it, or something as good, is there.
needs() {
    case $1 in
    core) cat <<'END'
build-essential has_header stdio.h
pkg-config has_command pkg-config
libuv1-dev has_library libuv
libjansson-dev has_library jansson
libxxhash-dev has_library libxxhash
libdw-dev has_library libdw
libsodium-dev has_library libsodium
libhwloc-dev has_library hwloc
libyaml-dev has_library yaml-0.1
END
        ;;
    build) needs core && cat <<'END'
libopenblas-dev has_library openblas
zlib1g-dev has_library zlib
END
        ;;
    data) echo "dataset-fashion-mnist test -d /usr/share/datasets/fashion-mnist" ;;
    compat) echo "libinih-dev has_library inih" ;; # which earlier releases were built with
    deb) echo "dpkg-dev has_command dpkg-shlibdeps" ;;
    consumers) printf '%s\n' "cmake has_command cmake" "zsh has_command zsh" ;;
    bench) echo "time test -x /usr/bin/time" ;;
    man) echo "lowdown has_command lowdown" ;;
    test) cat <<'END'
libcriterion-dev has_library criterion
python3-venv has_venv
ca-certificates test -d /etc/ssl/certs
END
        ;;
    browser) cat <<'END'
chromium has_command chromium
fonts-dejavu-core test -e /usr/share/fonts/truetype/dejavu/DejaVuSans.ttf
END
        ;;
    mpi) cat <<'END'
libopenmpi-dev has_library ompi-c
libpmix-dev has_library pmix
openmpi-bin has_command mpirun
END
        ;;
    cluster) cat <<'END'
slurmctld test -x /usr/sbin/slurmctld
slurmd test -x /usr/sbin/slurmd
slurm-client has_command srun
munge test -x /usr/sbin/munged
iproute2 has_command ip
END
        ;;
    lint) cat <<'END'
clang-format has_command clang-format
clang-tidy has_command clang-tidy
shellcheck has_command shellcheck
git has_command git
END
        ;;
    fuzz) cat <<'END'
clang has_command clang
libclang-rt-dev has_fuzzer
END
        ;;
    *) echo "packages.sh: unknown set $1" >&2 && exit 2 ;;
    esac
}

has_command() { command -v "$1"; }
has_library() { pkg-config --exists "$1"; }
# CC may hold several words, such as "ccache gcc".
has_header() { echo "#include <$1>" | ${CC:-cc} -E -; }
has_venv() { python3 -c 'import ensurepip, venv'; }
has_fuzzer() { ls "$(clang --print-runtime-dir)"/libclang_rt.fuzzer*; }

verb=${1:?usage: packages.sh missing|check|install SET...}
shift
wanted=$(for set in "$@"; do needs "$set"; done)
missing=$(echo "$wanted" | while read -r package probe; do
    $probe </dev/null >/dev/null 2>&1 || printf ' %s' "$package"
done)
[ -n "$missing" ] || exit 0
[ "$verb" != missing ] || { echo "$missing" && exit 0; }

if [ "$verb" = check ] || ! has_command apt-get >/dev/null; then
    echo "These packages are missing (by their Debian and Ubuntu names):$missing" >&2
    echo "Install them with: sudo apt-get install$missing" >&2
    echo "Without root, conda-forge has a compiler and the libraries:" >&2
    echo "  conda env create -f environment.yml && conda activate accel-build" >&2
    exit 1
fi

as_root="env"
[ "$(id -u)" = 0 ] || as_root="sudo env"
echo "Installing with apt-get, as root:$missing"
$as_root apt-get update -qq
# shellcheck disable=SC2086 # one word per package
$as_root DEBIAN_FRONTEND=noninteractive apt-get install -qq -y --no-install-recommends $missing
