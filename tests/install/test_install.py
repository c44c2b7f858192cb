"""A fresh clone is installed and packed, and then removed. An outside program uses what is left."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest

from e2e.manual import examples
from harness import ROOT
from install.building import make

PREFIX = "my prefix"
TRAIN = """eval cc fit.c -o fit "$(pkg-config --cflags --libs accel)"
accel-launch -n 2 ./fit && ./fit && accel-config test && accel-ctl report"""


def files(folder):
    return [path for path in folder.rglob("*") if not path.is_dir()]


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    site = tmp_path_factory.mktemp("site")
    clone = site / "clone"
    subprocess.run(["git", "clone", "-q", ROOT, clone], check=True)
    make(clone, "install", f"PREFIX={site / PREFIX}")
    make(clone, "install", f"DESTDIR={site / 'staged'}")
    assert len(files(site / "staged/usr/local")) == len(files(site / PREFIX))
    make(clone, "uninstall", f"DESTDIR={site / 'staged'}")
    make(clone, "deb", "dist")
    for package in clone.glob("build/accel[-_]*"):
        shutil.move(package, site)
    shutil.rmtree(clone)
    return site


@pytest.fixture
def shell(start, site, tmp_path):
    (tmp_path / "fit.c").write_text(examples("accel.3", "c")[0])
    prefix = site / PREFIX
    env = {"PATH": f"{prefix}/bin:{os.environ['PATH']}", "PREFIX": str(prefix)}
    env["PKG_CONFIG_PATH"] = f"{prefix}/lib/pkgconfig"
    return lambda script: start("bash", "-ec", script, env=env).finish().out


def test_uninstall_removes_every_file_and_dist_has_the_sources(site):
    assert files(site / "staged") == []
    listing = subprocess.check_output(["tar", "tf", *site.glob("accel-*.tar.gz")], text=True)
    assert "/runtime/include/accel.h\n" in listing


@pytest.mark.skipif(not shutil.which("nvcc"), reason="needs the CUDA toolkit")
def test_a_build_follows_the_toolkit_and_installing_keeps_its_choice(tmp_path):
    library = tmp_path / "build/lib/libaccel.so.0"
    for choice in (["CUDA="], [], ["CUDA="]):
        make(ROOT, f"BUILD={tmp_path}/build", *choice, library)
        assert (b"libnccl" in library.read_bytes()) == (not choice)
    make(ROOT, f"BUILD={tmp_path}/build", "install", f"PREFIX={tmp_path}/usr")
    assert b"libnccl" not in (tmp_path / "usr/lib/libaccel.so.0").read_bytes()


def test_a_program_builds_through_pkg_config_and_trains(shell):
    assert shell(TRAIN).startswith("[rank 0] 49.50\n49.50\n")


def test_a_program_builds_through_cmake(shell, tmp_path):
    (tmp_path / "CMakeLists.txt").write_text(examples("accel.3", "cmake")[0])
    build = 'cmake -B out -DCMAKE_PREFIX_PATH="$PREFIX" >&2 && cmake --build out >&2'
    assert shell(f"{build} && accel-launch out/fit") == "49.50\n"


def test_the_deb_installs_and_trains(start, site, tmp_path):
    if os.geteuid() != 0:
        pytest.skip("needs root, for a private copy of /usr")
    (tmp_path / "fit.c").write_text(examples("accel.3", "c")[0])
    script = f"""mkdir layers && mount -t tmpfs tmpfs layers
        for top in usr var etc; do
            mkdir layers/$top layers/work-$top
            mount -t overlay -o lowerdir=/$top,upperdir=layers/$top,workdir=layers/work-$top x /$top
        done
        dpkg -i {site}/accel_*.deb >&2
        dpkg -L accel | grep -q man1/accel-launch.1.gz
        {TRAIN}"""
    job = start("unshare", "--mount", "bash", "-ec", script).finish()
    assert job.out.startswith("[rank 0] 49.50\n49.50\n")
    assert not Path("/usr/libexec/accel/accel-stack").exists()


@pytest.mark.parametrize(
    ("typed", "completed"),
    [
        ("accel-launch --hang", "--hang-timeout"),
        ("accel-ctl res", "resize"),
        ("accel-config set training.mi", "training.micro_batch"),
    ],
)
@pytest.mark.parametrize("name", ["bash", "zsh"])
def test_tab_completes(terminal, site, name, typed, completed):
    share = site / PREFIX / "share"
    path = f"PATH={site / PREFIX}/bin:{os.environ['PATH']}"
    terminal.run("env", path, "TERM=xterm", name, "--norc" if name == "bash" else "-f")
    set_up = {
        "bash": f"source '{share}/bash-completion/completions/accel-ctl'",
        "zsh": f"fpath+=('{share}/zsh/site-functions'); autoload compinit; compinit -uD",
    }
    terminal.type(f"{set_up[name]}; PS1=$((6 * 7))ready\n")
    terminal.expect("42ready")
    terminal.type(f"{typed}\t")
    terminal.expect(completed[len(typed.split()[-1]) :])
