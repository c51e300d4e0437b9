from tests.system.shop import scene

__all__ = ["scene"]
