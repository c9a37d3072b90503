"""Distributed tensors, and everything that users call on arrays."""
