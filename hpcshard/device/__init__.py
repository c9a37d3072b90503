"""Where arrays live: the host (NumPy) or a GPU (CuPy). Only this package imports cupy."""
