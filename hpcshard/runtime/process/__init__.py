"""This process: its environment, its MPI library, and how it ends."""
