"""Distributed tensors: making them, resharding them, and their halos."""
