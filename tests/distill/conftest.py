from tests.support.plugins import place

__all__ = ["place"]
