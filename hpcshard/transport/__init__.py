"""The ways in which the bytes of a round travel, and the choice among them."""
