import pytest

from harness.cluster.local_ray import LocalRay, confined_to_loopback


@pytest.fixture(scope="module")
def private_ray(tmp_path_factory):
    """Run one of our private Rays, which all of a module's runs then use."""
    logs = tmp_path_factory.mktemp("ray")
    with confined_to_loopback():
        node = LocalRay()
        try:
            node.start(4, logs, "WARNING")
            yield
        finally:
            node.stop()
