"""Computing with distributed tensors."""
