#!/bin/sh
# build-env.sh DIR: the environment of environment.yml, with the tools that make a wheel in DIR/tools.
set -eu
folder=$(realpath -m "${1:?usage: build-env.sh DIR}")
conda=$(command -v micromamba || command -v mamba || command -v conda) || {
    echo "The wheel is built with conda-forge's compiler, so it needs micromamba, mamba or conda." >&2
    exit 1
}
echo "Installing a compiler, the libraries and auditwheel into $1"
rm -rf "$folder"
"$conda" env create -q -y -p "$folder" -f environment.yml >/dev/null

python3 -m venv "$folder/tools"
"$folder/tools/bin/python" -m pip install -q 'auditwheel==6.*' 'patchelf>=0.18' 'setuptools>=70.1' wheel
