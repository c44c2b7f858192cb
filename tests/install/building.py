"""Running make from a test."""

import os
import re
import subprocess

from harness import ROOT

WHEEL_ENV = ROOT / "build/wheel-env"
OLD_LIBRARIES = ROOT / "build/old-libraries"


def make(folder, *arguments, env=None, status=0):
    """Returns what it prints besides its progress. Optimising would only take time."""
    steering = re.compile(".*MAKE.*|PREFIX|DESTDIR")
    environment = {key: value for key, value in os.environ.items() if not steering.fullmatch(key)}
    done = subprocess.run(
        ["make", "-s", f"-j{os.cpu_count()}", "CFLAGS=-O0", *arguments],
        cwd=folder,
        env={**environment, **(env or {})},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )
    said = re.sub(r"(?m)^(NV)?CC .*\n", "", done.stdout)
    assert done.returncode == status, said
    return said
