"""What pip calls to build the repository's root (PEP 517).

The wheel is runtime/python's, with all that `make install` installs added as its data, which pip
puts in the environment's own bin, lib, libexec and include. Where the libraries are missing, it is
the Python package alone. pip hides what a build prints, so the wheel's version and summary say
what it holds.
"""

import os
import re
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]


class UnsupportedOperation(Exception):
    """The name by which PEP 517 lets a backend refuse to make an sdist."""


def run(*command: str | Path) -> str:
    return subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout


def only(folder: Path, pattern: str) -> Path:
    (path,) = folder.glob(pattern)
    return path


def substitute(path: Path, pattern: str, replacement: str) -> None:
    changed, count = re.subn(pattern, replacement, path.read_text(), count=1, flags=re.M)
    assert count == 1, f"{path} has no {pattern}"
    path.write_text(changed)


def unpack(wheel: Path, folder: Path) -> Path:
    run(sys.executable, "-m", "wheel", "unpack", "-d", folder, wheel)
    return only(folder, "*")


def pack(tree: Path, folder: Path) -> Path:
    """Returns the new wheel, which is in `folder`."""
    with tempfile.TemporaryDirectory() as temporary:
        run(sys.executable, "-m", "wheel", "pack", "-d", temporary, tree)
        wheel = only(Path(temporary), "*.whl")
        return Path(shutil.move(wheel, folder / wheel.name))


def python_package(work: Path, version_label: str = "") -> Path:
    """Its unpacked wheel. It is built from a copy, since setuptools writes among the sources."""
    source = work / "source"
    shutil.copytree(ROOT / "runtime/python", source, ignore=shutil.ignore_patterns("build"))
    shutil.copy(ROOT / "LICENSE", source)
    substitute(source / "pyproject.toml", r'^version = "[^"]*', rf"\g<0>{version_label}")
    build = "from setuptools.build_meta import build_wheel; build_wheel('..')"
    subprocess.run([sys.executable, "-c", build], cwd=source, stdout=subprocess.DEVNULL, check=True)
    return unpack(only(work, "*.whl"), work / "unpacked")


def summarise(tree: Path, words: str) -> None:
    substitute(only(tree, "*.dist-info/METADATA"), "^Summary: .*", rf"\g<0>. {words}")


def add_programs(tree: Path, make: list[str]) -> None:
    """`make` is the command, with its variables."""
    prefix = tree / f"{tree.name}.data/data"
    jobs = len(os.sched_getaffinity(0))
    if subprocess.call([*make, f"-j{jobs}", "install", f"PREFIX={prefix}", "DESTDIR="]) != 0:
        sys.exit("accel did not compile; make's messages are above")
    # A wheel holds no links, and does not know where it will be installed.
    (prefix / "lib/libaccel.so").unlink()
    (prefix / "lib/libaccel.so").write_text("INPUT(libaccel.so.0)\n")
    substitute(prefix / "lib/pkgconfig/accel.pc", "^prefix=.*", "prefix=${pcfiledir}/../..")
    (prefix / "libexec/accel/from-wheel").write_text(
        "By this file the launcher and the Python package know that they were installed together.\n"
    )
    facts = only(tree, "*.dist-info/WHEEL")
    substitute(facts, "^Root-Is-Purelib: .*", "Root-Is-Purelib: false")
    substitute(facts, "^Tag: .*", f"Tag: py3-none-{sysconfig.get_platform().replace('-', '_')}")


def make_command(*variables: str) -> list[str]:
    return ["make", "--no-print-directory", "-C", str(ROOT), f"PYTHON={sys.executable}", *variables]


def obstacle() -> str | None:
    """Why the programs cannot be built here."""
    if sys.platform != "linux":
        return "the commands and libaccel need Linux"
    if not shutil.which("make"):
        return "make is missing"
    missing = run(ROOT / "scripts/packages.sh", "missing", "core").strip()
    return f"these are missing (by their Debian names): {missing}" if missing else None


def build_wheel(
    wheel_directory: str, config_settings: object = None, metadata_directory: str | None = None
) -> str:
    with tempfile.TemporaryDirectory() as temporary:
        work = Path(temporary)
        if reason := obstacle():
            tree = python_package(work, "+python.only")
            words = f"This is the Python package alone, because {reason}. See accel-install(7)."
        else:
            tree = python_package(work)
            # A user's compiler may be newer than ours, and have more to warn about.
            make = make_command(f"BUILD={work}/build", "WERROR=")
            add_programs(tree, make)
            features = run(*make, "features").splitlines()
            words = f"With the commands and libaccel. {'. '.join(features)}."
        print(words)
        summarise(tree, words)
        return pack(tree, Path(wheel_directory)).name


def build_sdist(sdist_directory: str, config_settings: object = None) -> str:
    raise UnsupportedOperation("`make dist` makes an archive of the sources, which pip can install")
