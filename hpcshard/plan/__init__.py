"""The planner: pure functions from layouts to one rank's rounds of messages.

Layouts become `tables` of boxes. A route (`routes`, or `patterns` for collectives) is a chain of
`moves` between tables, and each move lists one rank's transfers. `schedule` cuts these into
`rounds` that fit a memory budget. The work of a round is box operations on `regions`.
"""
