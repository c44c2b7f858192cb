#!/bin/sh
# managed-env.sh BASE oldest|newest: an environment inside BASE, which shares its PyTorch, with the
# Hugging Face libraries at one end of the versions that managed scripts support.
set -eu
base=${1:?usage: managed-env.sh BASE oldest|newest}
end=${2:?usage: managed-env.sh BASE oldest|newest}
folder=$base/$end
echo "Installing the $end supported Hugging Face libraries into $folder"
rm -rf "$folder"
"$base/bin/python" -m venv --without-pip "$folder"
packages='import sysconfig; print(sysconfig.get_path("purelib"))'
"$base/bin/python" -c "$packages" >"$("$folder/bin/python" -c "$packages")/base.pth"
"$folder/bin/python" -m pip install -q -r "$(dirname "$0")/../tests/torch/managed/$end.txt"

# The tests' sitecustomize.py gives this to transformers, which would work it out at each import.
"$folder/bin/python" - >"$folder/model-index.marshal" <<'PYTHON'
import marshal, sys
from transformers import models
from transformers.utils.import_utils import create_import_structure_from_path
marshal.dump(create_import_structure_from_path(models.__file__), sys.stdout.buffer)
PYTHON
