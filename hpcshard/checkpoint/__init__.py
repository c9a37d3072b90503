"""Saving and loading states with many ranks: their items, rules for layouts, and the manager."""
