"""The formats that are HDF5: checkpoints, netCDF-4, and what other programs wrote."""
