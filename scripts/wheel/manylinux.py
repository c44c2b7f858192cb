"""manylinux.py ENVIRONMENT BUILD: the wheel for any Linux with glibc 2.28 or later, into BUILD.

It is what backend.py builds, compiled in the environment of environment.yml, with the libraries
that it takes from there.
"""

import json
import os
import platform
import re
import shutil
import sys
import tempfile
from pathlib import Path

from backend import add_programs, make_command, only, pack, python_package, run, summarise, unpack

# They must be the site's own, which know its network and its scheduler.
NEVER_BUNDLED = ("libmpi.so.*", "libpmix.so.*")
BUNDLED = "lib/accel"


def binaries(folder: Path) -> list[Path]:
    files = [path for path in folder.rglob("*") if path.is_file()]
    return [path for path in files if path.read_bytes().startswith(b"\x7fELF")]


def needed(binary: Path) -> list[str]:
    return run("patchelf", "--print-needed", binary).split()


def bundle(tree: Path, environment: Path, work: Path) -> Path:
    """Has auditwheel add the libraries, and returns the new tree."""
    for binary in binaries(tree):
        run("patchelf", "--remove-rpath", binary)
    # auditwheel puts the project's name before this. Only within the wheel's data does the way
    # from a program to its libraries stay the same when pip installs them.
    folder = f"-{tree.name.partition('-')[2]}.data/data/{BUNDLED}"
    run(
        "env", f"LD_LIBRARY_PATH={environment}/lib", "auditwheel", "repair", "--only-plat",
        f"--plat=manylinux_2_28_{platform.machine()}", f"--lib-sdir={folder}",
        *(f"--exclude={name}" for name in NEVER_BUNDLED), "-w", work / "repaired", pack(tree, work),
    )  # fmt: skip
    return unpack(only(work / "repaired", "*.whl"), work / "bundled")


def rename_preloaded_symbols(prefix: Path, work: Path) -> None:
    """libaccel is preloaded, so its libraries come before a program's own in every search for a
    symbol. auditwheel renames only their files: a program would still get our json_object_get in
    place of that of its own jansson, or of json-c."""
    for name in needed(prefix / "lib/libaccel.so.0"):
        library = prefix / BUNDLED / name
        if not library.exists():
            continue
        listing = run("nm", "--dynamic", "--defined-only", library)
        symbols = re.findall(r"(?m)^\w+ [^A] (\w+)", listing)
        (work / "names").write_text("".join(f"{each} accel_bundled_{each}\n" for each in symbols))
        for binary in binaries(prefix):
            if binary == library or name in needed(binary):
                run("patchelf", "--rename-dynamic-symbols", work / "names", binary)


def add_licences(tree: Path, environment: Path) -> None:
    """Each bundled library's, from its conda package, and a list that leads to their sources."""
    folder = only(tree, "*.dist-info") / "licenses/bundled"
    packages = [json.loads(path.read_text()) for path in environment.glob("conda-meta/*.json")]
    owners = {file: package for package in packages for file in package["files"]}
    lines = [
        f"The libraries in {BUNDLED} are conda-forge's builds, with new names for their files and",
        "for jansson's symbols. Each can be replaced by another build. The recipe beside each",
        "licence names the library's source, and has the patches that conda-forge applied.",
        "",
    ]
    for library in sorted(only(tree, f"*.data/data/{BUNDLED}").iterdir()):
        package = owners["lib/" + re.sub(r"-[0-9a-f]{8}(?=\.)", "", library.name)]
        info = Path(package["extracted_package_dir"], "info")
        if not (info / "licenses").is_dir():
            sys.exit(
                f"{info} has no licence for {library.name}; if conda's cache was emptied, "
                f"remove {environment} and try again"
            )
        for part in ("licenses", "recipe"):
            shutil.copytree(info / part, folder / package["name"] / part, dirs_exist_ok=True)
        lines.append(
            f"{library.name}: {package['name']} {package['version']}, {package['license']}"
        )
    # elfutils comes with the LGPL alone, which adds to the GPL. GNU Make has that text.
    shutil.copy(
        Path(owners["bin/make"]["extracted_package_dir"], "info/licenses/COPYING"), folder / "GPL-3"
    )
    (folder / "README").write_text("\n".join(lines) + "\n")


def main(environment: Path, build: Path) -> None:
    os.environ["PATH"] = f"{Path(sys.executable).parent}:{environment}/bin:{os.environ['PATH']}"
    # pkg-config must look in this environment alone, whichever one the user has active.
    os.environ.update(CONDA_PREFIX=str(environment), PKG_CONFIG_PATH="")
    make = make_command(f"BUILD={build}/wheel", f"CC={environment}/bin/gcc")
    features = run(*make, "features").splitlines()
    if lacking := [line for line in features if ": no" in line and "CUDA= leaves" not in line]:
        sys.exit("\n".join([*lacking, "The wheel needs it. `make wheel CUDA=` does without CUDA."]))
    with tempfile.TemporaryDirectory() as temporary:
        work = Path(temporary)
        tree = python_package(work)
        add_programs(tree, make)
        verdicts = ". ".join(line.partition(",")[0] for line in features)
        summarise(tree, f"With the commands and libaccel. {verdicts}.")
        tree = bundle(tree, environment, work)
        rename_preloaded_symbols(only(tree, "*.data/data"), work)
        add_licences(tree, environment)
        print(f"Built {os.path.relpath(pack(tree, build))}")


if __name__ == "__main__":
    main(*(Path(word).resolve() for word in sys.argv[1:]))
