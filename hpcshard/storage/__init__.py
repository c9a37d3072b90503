"""Formats and the file system: bytes and typed entries, no ranks. Only this imports h5py."""
