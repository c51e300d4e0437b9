import pytest

from orderflow.drills.scene import Options, Scene

pytest.register_assert_rewrite("tests.support")


@pytest.fixture
def scene(servers, tmp_path):
    """A deployment that can also place orders, cause faults and check that all has settled."""
    servers.reset()
    with Scene(servers, tmp_path, Options()) as empty:
        yield empty
