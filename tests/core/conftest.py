import pytest

from hpcshard.runtime.compiled import CORE


@pytest.fixture(autouse=True, scope="session")
def with_the_core():
    """Without it, the interpreter would be compared with itself."""
    assert CORE.module is not None, f"the compiled core is missing: {CORE.missing}"
