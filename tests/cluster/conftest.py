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


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    if report.failed and "cluster" in item.funcargs:
        report.sections += item.funcargs["cluster"].describe()
    return report
