"""opscope: where the time and the memory of a deep-learning program went."""

from opscope.errors import OpscopeError

__all__ = ["OpscopeError"]
__version__ = "0.1.0"
