"""A sample of chaos.py's runs: each fault once, every other one on two simulated nodes."""

import pytest
from chaos import CAUSES, judge


@pytest.mark.parametrize("seed", range(len(CAUSES)), ids=list(CAUSES))
def test_a_fault_ends_the_job_with_its_cause_and_whole_checkpoints(seed):
    assert judge(seed, {"MPIR_CVAR_NUM_CLIQUES": str(1 + seed % 2)}) == list(CAUSES)[seed]
