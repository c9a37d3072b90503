"""The planner: pure functions from layouts to one rank's rounds of messages.

The way down is layout, `tables` of boxes, a route of moves between tables (`routes`, or
`patterns`), one rank's transfers in each move (`moves`), and rounds that fit a memory budget
(`rounds`). The transfers of a move that changes how blocks are dealt come from `cyclic`.
"""
