import pytest

pytest.register_assert_rewrite("tests.support")

# example


def pytest_collection_modifyitems(items):
    """The longest tests start first, so that no worker is left alone with one at the end."""
    items.sort(key=lambda item: not item.nodeid.startswith("tests/tools/"))


@pytest.fixture
def scene(servers, tmp_path):
    """A deployment that can also place orders, cause faults and check that all has settled."""
    from orderflow.shop.drills.scene import Options, Scene

    servers.reset()
    with Scene(servers, tmp_path, Options()) as empty:
        yield empty


# /example
