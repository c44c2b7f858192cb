"""Building on other systems than this one: older, without root, or with parts missing."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from harness import ROOT
from install.building import OLD_LIBRARIES, WHEEL_ENV, make

needs_toolkit = pytest.mark.skipif(not shutil.which("nvcc"), reason="needs the CUDA toolkit")


def link_all(folder, paths, but=()):
    folder.mkdir(parents=True, exist_ok=True)
    for path in paths:
        if path.name not in but and not (folder / path.name).exists():
            (folder / path.name).symlink_to(path)
    return folder


def only_libraries(tmp_path, but):
    """Variables with which pkg-config finds the old libraries, then those of environment.yml."""
    files = [*OLD_LIBRARIES.glob("lib/pkgconfig/*"), *WHEEL_ENV.glob("lib/pkgconfig/*")]
    return {"PKG_CONFIG_LIBDIR": str(link_all(tmp_path / "pkgconfig", files, but))}


@pytest.fixture
def toolkit(tmp_path):
    """The machine's, without NCCL."""
    real = Path(shutil.which("nvcc")).resolve().parent.parent
    link_all(tmp_path / "cuda/include", real.glob("include/*"), but=["nccl.h"])
    return link_all(tmp_path / "cuda", [real / "bin"])


def test_it_builds_with_glibc_2_28_libuv_1_42_and_pmix_4_0_and_without_openblas(start, tmp_path):
    build = tmp_path / "build"
    said = make(
        ROOT,
        f"BUILD={build}",
        f"CC={WHEEL_ENV}/bin/gcc",
        f"LDFLAGS=-Wl,-rpath,{OLD_LIBRARIES}/lib",
        "CUDA=",
        env=only_libraries(tmp_path, but=["openblas.pc"]),
    )
    assert said.splitlines()[-3:] == [
        "MPI: yes, Open MPI 5.0.5",
        "CUDA: no, CUDA= leaves it out",
        "Examples: no, they need OpenBLAS and zlib (libopenblas-dev, zlib1g-dev)",
    ]
    assert not (build / "examples").exists()
    assert (
        f"{OLD_LIBRARIES}/lib/libuv.so.1" in start("ldd", build / "bin/accel-launch").finish().out
    )
    assert "their sums are right" in start(build / "bin/accel-config", "test").finish().out


def test_a_missing_library_is_named_with_both_ways_to_get_it(tmp_path):
    env = only_libraries(tmp_path, but=["libuv.pc"])
    said = make(ROOT, f"BUILD={tmp_path}/build", "CUDA=", env=env, status=2)
    assert "sudo apt-get install libuv1-dev\n" in said
    assert "conda env create -f environment.yml && conda activate accel-build" in said


@pytest.mark.parametrize(("hidden", "why"), [("ompi-c", "no Open MPI"), ("pmix", "no PMIx")])
def test_it_says_why_there_is_no_mpi(tmp_path, hidden, why):
    said = make(ROOT, "features", env=only_libraries(tmp_path, but=[f"{hidden}.pc"]))
    assert said.startswith("MPI: no, ")
    assert f"pkg-config finds {why}" in said


@needs_toolkit
def test_it_says_why_there_is_no_cuda(toolkit, tmp_path):
    assert "CUDA: no, nvcc is not in PATH" in make(ROOT, "features", env={"PATH": "/usr/bin:/bin"})
    assert f"CUDA: no, {tmp_path} lacks bin/nvcc" in make(ROOT, "features", f"CUDA={tmp_path}")
    said = make(ROOT, "features", f"CUDA={toolkit}")
    assert f"CUDA: no, there is a toolkit in {toolkit} but no nccl.h" in said
    assert "The wheel needs it" in make(
        ROOT, "wheel", f"BUILD={tmp_path}", f"CUDA={toolkit}", status=2
    )


@needs_toolkit
@pytest.mark.parametrize("place", ["NCCL_HOME", "NCCL_ROOT", "EBROOTNCCL", "CPATH", "wheel"])
def test_nccl_is_found_where_modules_and_wheels_put_it(toolkit, tmp_path, place):
    nccl = tmp_path / "nccl"
    env = {place: f"/nowhere:{nccl}/include" if place == "CPATH" else str(nccl)}
    if place == "wheel":
        subprocess.run([sys.executable, "-m", "venv", "--without-pip", nccl], check=True)
        env = {"PATH": f"{nccl}/bin:{os.environ['PATH']}"}
        nccl = next(nccl.glob("lib/*/site-packages")) / "nvidia/nccl"
    real = (toolkit / "bin").resolve().parent
    link_all(nccl / "include", [real / "include/nccl.h"])
    link_all(nccl / "lib", [real / "lib64/libnccl.so.2"])
    objects = [tmp_path / f"obj/runtime/comm/nccl/{name}.o" for name in ("library", "transport")]
    said = make(ROOT, f"BUILD={tmp_path}", f"CUDA={toolkit}", "features", *objects, env=env)
    assert f"CUDA: yes, {toolkit}, with nccl.h from {nccl}/include\n" in said
    assert f"{nccl}/lib\0".encode() in objects[0].read_bytes()
