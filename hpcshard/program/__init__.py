"""Programs: recording calls once, and running them many times."""
