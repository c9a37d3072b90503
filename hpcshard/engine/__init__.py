"""Requests, the loop that runs their rounds, and the transports that carry them."""
