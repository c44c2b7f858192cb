from functools import partial

import pytest

pytest.register_assert_rewrite("compat.versions")

from compat.versions import RELEASES, Training, Version  # noqa: E402


@pytest.fixture(params=RELEASES)
def release(request):
    version = Version.released(request.param)
    assert version.build.exists(), f"release {request.param} is not built; run make test-compat"
    return version


@pytest.fixture
def train(start, tmp_path):
    """train(version, run folder, workers, *command, **settings); follow it with .finish()."""
    return partial(Training, start, tmp_path)
