"""From one rank's transfers to its schedule: rounds that fit a memory budget."""
