"""Checkpoints, and files that others wrote. Only this package imports h5py, and only when used."""
