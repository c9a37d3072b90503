"""A pytest plugin that lets hpcshard say why it aborts a job, although output is being captured.

It stands outside the package, so that test runs that do not use hpcshard need not import it.
"""

import os

stderr = 2


def pytest_configure() -> None:
    """Duplicate standard error now, while pytest has suspended its capture."""
    global stderr
    stderr = os.dup(2)
