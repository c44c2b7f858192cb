#!/bin/sh
# mpi-env.sh DIR PACKAGE...: an MPI from conda-forge, in a folder of its own, so that the system's
# mpirun and libraries stay as they are.
set -eu
folder=${1:?usage: mpi-env.sh DIR PACKAGE...}
shift
for tool in micromamba mamba conda; do
    if command -v "$tool" >/dev/null; then
        echo "Installing $* into $folder"
        rm -rf "$folder"
        exec "$tool" create -q -y -p "$(realpath -m "$folder")" --override-channels -c conda-forge "$@"
    fi
done
echo "mpi-env.sh: installing $* needs micromamba, mamba or conda in PATH" >&2
exit 1
