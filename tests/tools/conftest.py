from tests.system.shop import scene

__all__ = ["scene"]


def pytest_collection_modifyitems(items):
    """The longest tests start first, so that no worker is left alone with one at the end."""
    items.sort(key=lambda item: not item.nodeid.startswith("tests/tools/"))
