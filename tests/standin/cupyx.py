"""The stand-in for cupyx."""

from cupy._memory import empty_pinned

__all__ = ["empty_pinned"]
