"""Tests run on whichever driver OCL_ICD_VENDORS names, or else on those installed."""

import contextlib
import os
import signal
import sys

import pytest
from hypothesis import HealthCheck, settings
from opencl_programs import driver  # noqa: F401
from services import Service, oclgrind_library

from master import Cluster

os.environ["CLSPAN_INTERFACES"] = "127.0.0.1"
os.environ.pop("CLSPAN_NODES", None)
# Tests send Ctrl-C, which a shell makes its background jobs ignore.
signal.signal(signal.SIGINT, signal.default_int_handler)

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--platform", help="where nodes run: a name in tests/platforms/pythons.py")


@pytest.fixture(scope="session", autouse=True)
def python_of_nodes(pytestconfig):
    """Only child processes load OpenCL, so it is enough that they start on the other platform."""
    with pytest.MonkeyPatch.context() as patch:
        if name := pytestconfig.getoption("platform"):
            from pythons import python_on

            patch.setattr(sys, "executable", str(python_on(name)))
        yield


@pytest.fixture(scope="session", autouse=True)
def key_file(tmp_path_factory):
    path = tmp_path_factory.mktemp("key") / "cluster.pem"
    os.environ["CLSPAN_KEY"] = str(path)
    return path


@pytest.fixture
def start_service():
    """Starts services that end with the test."""
    with contextlib.ExitStack() as stack:
        yield lambda *options, **settings: stack.enter_context(Service(*options, **settings))


@pytest.fixture(scope="module")
def services():
    """Two services, named a and b."""
    with Service("--name", "a", "--threads", 1) as a, Service("--name", "b", "--threads", 1) as b:
        yield [a, b]


@pytest.fixture(scope="module")
def cluster(services):
    """All the services over TCP and TLS. Each gets a share of every job."""
    addresses = [each.address for each in services]
    with Cluster(addresses, min_nodes=len(services), split="always") as cluster:
        yield cluster


@pytest.fixture(scope="session")
def oclgrind_environment(tmp_path_factory):
    """For a node with a second kind of device: one that has its own memory, and checks accesses."""
    if not oclgrind_library():
        pytest.skip("Oclgrind is not installed")
    file = tmp_path_factory.mktemp("vendors") / "oclgrind.icd"
    file.write_text(f"{oclgrind_library()}\n")
    return {"OCL_ICD_VENDORS": str(file)}
