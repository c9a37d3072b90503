"""Start-up, communicators, agreement and abort. Only this package imports mpi4py."""
