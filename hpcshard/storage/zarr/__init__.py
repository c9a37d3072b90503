"""Zarr stores of formats 2 and 3, which the zarr package reads."""
