import os

import pytest

from cluster.machines import Cluster


@pytest.fixture
def cluster(start, launch, tmp_path):
    if os.uname().nodename != "head":
        pytest.skip("needs the test cluster: run make test-cluster")
    cluster = Cluster(start, launch, tmp_path)
    yield cluster
    cluster.restore()
