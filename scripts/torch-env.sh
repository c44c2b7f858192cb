#!/bin/sh
# torch-env.sh DIR: a Python environment with PyTorch and the Hugging Face libraries.
set -eu
folder=${1:?usage: torch-env.sh DIR}
echo "Installing PyTorch and the Hugging Face libraries into $folder"
rm -rf "$folder"

# conda-forge has a build for the CPU alone, a tenth of the size of PyPI's.
for tool in micromamba mamba conda; do
    if command -v "$tool" >/dev/null; then
        exec "$tool" create -q -y -p "$(realpath -m "$folder")" --override-channels -c conda-forge \
            python=3.12 pytorch-cpu accelerate transformers datasets peft tensorboard cloudpickle \
            mypy pip setuptools
    fi
done
python3 -m venv "$folder"
"$folder/bin/python" -m pip install -q torch accelerate transformers datasets peft tensorboard cloudpickle \
    mypy setuptools
