"""Calls on plain arrays, with the arguments of torch.distributed."""
