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

# conda-forge has no inih. The system's archive calls nothing newer than glibc 2.28.
cp "$(pkg-config --variable=includedir inih)/ini.h" "$folder/include"
cp "$(pkg-config --variable=libdir inih)/libinih.a" "$folder/lib"
printf '%s\n' "Name: inih" "Description: inih" "Version: $(pkg-config --modversion inih)" "Libs: -linih" \
    >"$folder/lib/pkgconfig/inih.pc"

python3 -m venv "$folder/tools"
"$folder/tools/bin/python" -m pip install -q 'auditwheel==6.*' 'patchelf>=0.18' 'setuptools>=70.1' wheel
