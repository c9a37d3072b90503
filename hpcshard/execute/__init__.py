"""The executor: it runs a schedule on real arrays, over MPI."""
