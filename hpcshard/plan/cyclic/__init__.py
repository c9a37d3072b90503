"""Moving block-cyclic layouts, at a cost that does not grow with the number of blocks.

A table has a block-cyclic axis in places (`Cycle`), where each part is one box. So a move between
tables with the same cycles is like any other. Where they differ, the move is a `crossing`: what two
boxes have in common is found axis by axis, as `runs` that repeat. Runs multiply to `strided`
regions, which have one more axis for each repetition.
"""
