#!/bin/sh
# old-libraries.sh DIR: RHEL 9's libuv, 1.42, and Debian 11's PMIx, 4.0.0. That stands for Ubuntu
# 22.04's 4.1.2, which neither Debian nor conda-forge has.
set -eu
folder=$(realpath -m "${1:?usage: old-libraries.sh DIR}")
conda=$(command -v micromamba || command -v mamba || command -v conda) || {
    echo "The tests of installing need micromamba, mamba or conda." >&2
    exit 1
}
echo "Installing libuv 1.42 and PMIx 4.0 into $1"
rm -rf "$folder"
"$conda" create -q -y -p "$folder" --override-channels -c conda-forge --no-deps libuv=1.42

# apt gets lists of its own, so that the machine's stay as they are.
mkdir -p "$folder/apt/lists/partial"
cd "$folder/apt"
# shellcheck disable=SC2016 # apt expands it
mirror=$(apt-get indextargets --no-release-info --format '$(REPO_URI)' | grep -m1 '/debian/$')
echo "deb [signed-by=/usr/share/keyrings/debian-archive-keyring.gpg] $mirror bullseye main" >sources.list
apt() {
    apt-get -qq -o Dir::Etc::SourceList="$PWD/sources.list" -o Dir::Etc::SourceParts=- \
        -o Dir::State::Lists="$PWD/lists" -o Dir::Cache="$PWD" -o APT::Sandbox::User="$(id -un)" "$@"
}
apt update
apt download libpmix-dev/bullseye libpmix2/bullseye
for package in *.deb; do dpkg-deb -x "$package" .; done
mv usr/lib/*/pmix2 ../pmix
cd ..
rm -rf apt
printf '%s\n' "Name: pmix" "Description: PMIx" "Version: 4.0.0" "Cflags: -I$folder/pmix/include" \
    "Libs: -L$folder/pmix/lib -lpmix" >lib/pkgconfig/pmix.pc
