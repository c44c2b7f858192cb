"""The tests start hundreds of Pythons, so this spares them work that no test is about."""

import atexit
import gc
import marshal
import os
import sys
from importlib.machinery import PathFinder
from pathlib import Path

MODEL_INDEX = Path(sys.prefix, "model-index.marshal")


class KnownModels:
    """transformers reads the sources of all its models at each import, which takes a second.
    scripts/managed-env.sh has kept the result, and this hands it back."""

    def find_spec(self, name, path, target=None):
        if name != "transformers.utils.import_utils":
            return None
        spec = PathFinder.find_spec(name, path)
        execute = spec.loader.exec_module

        def execute_with_the_index(module):
            execute(module)
            scan = module.create_import_structure_from_path
            models = Path(module.__file__).parents[1] / "models"

            def recall(place):
                if os.fspath(place).removesuffix("/__init__.py") == os.fspath(models):
                    return marshal.loads(MODEL_INDEX.read_bytes())
                return scan(place)

            module.create_import_structure_from_path = recall

        spec.loader.exec_module = execute_with_the_index
        return spec


# A third of importing and exiting would go on looking for garbage. So each automatic collection
# sets all objects aside instead, which makes the libraries' own calls of gc.collect() quick too.
# Cycles among those objects are never freed, unless a test calls gc.unfreeze().
def set_aside(phase, facts):
    if phase == "start" and facts["generation"] == 0:
        gc.freeze()


gc.set_threshold(200_000)
gc.callbacks.append(set_aside)
atexit.register(gc.freeze)

if MODEL_INDEX.exists():
    sys.meta_path.insert(0, KnownModels())
