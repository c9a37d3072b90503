"""Meshes, placements and layouts: immutable values that need no MPI."""
