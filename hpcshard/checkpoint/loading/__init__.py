"""Loading a file as a new state, or into one that exists."""
