"""An ordinary user installs with pip into a fresh venv, and never sees the checkout."""

import os
import re
import shlex
import shutil
import subprocess
from pathlib import Path

import pytest

from e2e.manual import examples
from harness import ROOT, TORCH_PYTHON, Job
from install.building import OLD_LIBRARIES, make

pytestmark = pytest.mark.skipif(os.geteuid() != 0, reason="needs root, for private mounts")

NOBODY = 65534
GIT_URL = "git+file:///mnt/home/accel.git"
HIDE_DEV_PACKAGES = """for folder in /usr/include /usr/lib/*/pkgconfig; do
    mount -t tmpfs tmpfs $folder
done"""
# What the wheel must bring along.
HIDE_LIBRARIES = """for file in /usr/lib/*/lib{uv,jansson,sodium,yaml-0,dw,hwloc}.so.*; do
    mount --bind /dev/null $file
done"""
TRAINER = """import tiny
trainer = tiny.language_trainer(max_steps=4)
trainer.train()
print("world size", trainer.args.world_size)
tiny.report(trainer)
"""


class User:
    """Has a home, with a venv that is never activated. PyTorch and pip are lent to that."""

    def __init__(self, folder, hiding):
        self.folder, self.home, self.hiding = folder, folder / "home", hiding
        self.venv = self.home / "venv"
        self.home.mkdir()
        shutil.copy(ROOT / "tests/torch/managed/scripts/tiny.py", self.home)
        (self.home / "train.py").write_text(TRAINER)
        subprocess.run(
            ["git", "clone", "-q", "--bare", "--no-hardlinks", ROOT, self.home / "accel.git"],
            check=True,
        )
        subprocess.run(["chown", "-R", str(NOBODY), self.home], check=True)
        self.run("""/mnt/torch/bin/python -m venv --without-pip venv
            cd venv/lib/*/site-packages
            echo /mnt/torch/lib/python3.??/site-packages >base.pth""")

    def run(self, script, hiding=None, status=0):
        outer = f"""mount -t tmpfs tmpfs /mnt
            mkdir /mnt/home /mnt/torch
            mount --bind {self.home} /mnt/home
            mount --bind {TORCH_PYTHON.parent.parent} /mnt/torch
            mount -t tmpfs tmpfs {ROOT}
            {self.hiding if hiding is None else hiding}
            cd /mnt/home
            exec setpriv --reuid={NOBODY} --regid={NOBODY} --clear-groups \
                bash -ec {shlex.quote(script)}"""
        toolkit = Path(shutil.which("nvcc") or "/usr/bin/nvcc").parent
        env = {"HOME": "/mnt/home", "PATH": f"/usr/bin:/bin:{toolkit}", "CFLAGS": "-O0"}
        env |= {"XDG_CONFIG_HOME": "", "TMPDIR": "/tmp", "GLOO_SOCKET_IFNAME": "lo"}
        command = ["unshare", "--mount", "bash", "-ec", outer]
        job = Job(command, self.folder, self.folder / "output", env=env)
        try:
            job.finish(status)
        finally:
            job.kill()
        return job.out + job.err

    def install(self, source, **options):
        """PyPI has a newer PyTorch than the user, which pip must leave there."""
        said = self.run(f"venv/bin/python -m pip install {source}; rm -rf accel.git", **options)
        assert "Requirement already satisfied: torch" in said
        (self.version,) = re.findall(r"(?m)^Successfully installed accel.launch-(\S+)$", said)
        return self

    def summary(self):
        return self.run("venv/bin/python -m pip show accel-launch | grep ^Summary")


@pytest.fixture(scope="module")
def with_wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    make(ROOT, f"BUILD={folder}/build", "wheel")
    (wheel,) = folder.glob("build/*-py3-none-manylinux_2_28_*.whl")
    user = User(folder, f"{HIDE_DEV_PACKAGES}\n{HIDE_LIBRARIES}")
    shutil.copy(wheel, user.home)
    return user.install(wheel.name)


@pytest.fixture(scope="module")
def from_git(tmp_path_factory):
    return User(tmp_path_factory.mktemp("git"), HIDE_DEV_PACKAGES).install(GIT_URL, hiding="")


@pytest.fixture(params=["with_wheel", "from_git"])
def user(request):
    return request.getfixturevalue(request.param)


def symbols(binary, kind):
    return subprocess.check_output(["nm", "-Dj", f"--{kind}-only", binary], text=True).split()


def test_it_trains_a_managed_trainer_script_on_two_workers(user):
    said = user.run("venv/bin/accel-launch --managed -n 2 train.py")
    assert "managed: the whole promise" in said
    assert said.count("] world size 2\n") == 2
    first, second = re.findall(r"steps=4 digest=(\w+)", said)
    assert first == second


def test_the_commands_are_the_programs_themselves_and_pip_says_what_they_have(user):
    for name in ("launch", "config", "ctl"):
        assert (user.venv / f"bin/accel-{name}").read_bytes().startswith(b"\x7fELF")
    assert user.version == "0.1.0"
    assert re.search("With the commands and libaccel. MPI: yes.*CUDA: yes", user.summary())
    assert b"libnccl.so.2" in (user.venv / "lib/libaccel.so.0").read_bytes()


def test_the_package_finds_its_own_runtime_without_the_launcher(user):
    program = "from accel._native.library import library; print(library()._name)"
    assert user.run(f"venv/bin/python -c '{program}'") == "/mnt/home/venv/lib/libaccel.so.0\n"


def test_only_a_wheels_launcher_prefers_the_python_beside_it(with_wheel):
    said = with_wheel.run("""echo 'import sys; print(sys.prefix)' >where.py
        venv/bin/accel-launch where.py
        PYTHON_EXEC=/mnt/torch/bin/python venv/bin/accel-launch where.py
        cp -a venv copy && rm copy/libexec/accel/from-wheel
        copy/bin/accel-launch where.py""")
    assert said.split() == ["/mnt/home/venv", "/mnt/torch", "/usr"]


def test_the_wheels_helpers_find_their_libraries(with_wheel):
    assert "their sums are right" in with_wheel.run("venv/bin/accel-config test")
    crash = "venv/bin/python -c 'import ctypes; ctypes.string_at(0)'"
    said = with_wheel.run(f"venv/bin/accel-launch --set launch.bind=on {crash}", status=139)
    assert "ffi_call" in said


def test_the_wheels_runtime_is_preloaded_from_a_path_with_a_space(with_wheel):
    said = with_wheel.run("""cp -a venv 'my venv'
        'my venv/bin/accel-launch' cat /proc/self/maps""")
    assert "/my venv/lib/accel/libjansson" in said


def test_the_wheel_needs_only_glibc_2_28_and_has_a_licence_for_all_that_it_bundles(with_wheel):
    venv = with_wheel.venv
    bundled = [path.name for path in venv.glob("lib/accel/*")]
    assert not [name for name in bundled if re.search("mpi|pmix|cuda|nccl", name)]
    listed = next(venv.glob("lib/*/site-packages/*/licenses/bundled/README"))
    packages = dict(re.findall(r"(?m)^(lib\S+): (\S+)", listed.read_text()))
    assert sorted(packages) == sorted(bundled)
    assert all(any((listed.parent / name / "licenses").iterdir()) for name in packages.values())
    patterns = ("bin/accel-*", "lib/*.so.0", "lib/accel/*", "libexec/*/accel-*", "libexec/*/*.so")
    used = [
        name for each in patterns for path in venv.glob(each) for name in symbols(path, "undefined")
    ]
    assert max(map(int, re.findall(r"@GLIBC_2\.(\d+)", " ".join(used)))) <= 28


def test_the_wheel_trains_across_nodes_with_the_systems_mpi_and_suits_an_older_pmix(
    with_wheel, meeting
):
    """It was compiled with Open MPI 5 and PMIx 5, and Debian has version 4 of each."""
    venv = with_wheel.venv
    wanted = {
        name
        for name in symbols(venv / "libexec/accel/pmix.so", "undefined")
        if "pmix" in name.lower()
    }
    assert "PMIx_server_init" in wanted
    assert wanted <= set(symbols(OLD_LIBRARIES / "pmix/lib/libpmix.so.2", "defined"))

    (with_wheel.home / "fit.c").write_text(examples("accel.3", "c")[0])
    with_wheel.run(
        examples("accel-install.7", "sh")[-1].replace("$VIRTUAL_ENV", "$PWD/venv"), hiding=""
    )
    flags = " ".join(map(str, meeting.flags(2)))
    said = with_wheel.run(
        f"""export ACCEL_TOKEN=a-token-that-only-the-tests-know
        venv/bin/accel-launch {flags} --node-rank 1 --run-dir fitted ./fit &
        venv/bin/accel-launch {flags} --node-rank 0 --run-dir fitted ./fit
        wait $!""",
        hiding=HIDE_DEV_PACKAGES,
    )
    assert "starting 2 workers on 2 machines" in said
    assert "49.50\n" in said


def test_the_preloaded_runtime_does_not_replace_a_programs_own_jansson(with_wheel):
    (with_wheel.home / "own.c").write_text("""
        int json_array_size(void *array) { return 42; }
        int ask(void) { return json_array_size(0); }""")
    (with_wheel.home / "ask.py").write_text(
        'import ctypes; print(ctypes.CDLL("./own.so").ask())\n'
        'print("libjansson" in open("/proc/self/maps").read())'
    )
    said = with_wheel.run(
        """cc -shared -fPIC -nostdinc own.c -o own.so
        venv/bin/accel-launch ask.py""",
        hiding="",
    )
    assert said == "42\nTrue\n"


def test_without_the_libraries_pip_gives_the_package_alone_and_says_why(tmp_path):
    user = User(tmp_path, HIDE_DEV_PACKAGES).install(f"--no-build-isolation {GIT_URL}")
    assert user.version == "0.1.0+python.only"
    assert re.search("package alone, because these are missing.* libuv1-dev", user.summary())
    assert not list(user.venv.glob("bin/accel-*"))
    program = "from accel._native.library import library; library()"
    assert "`pip show accel-launch`" in user.run(f"venv/bin/python -c '{program}'", status=1)
