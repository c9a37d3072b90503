"""Each program of the tutorial runs as the page says, and prints what it shows."""

import re
import textwrap

import pytest
from launching import ROOT, succeed

PAGE = (ROOT / "docs" / "tutorial.rst").read_text()
PROGRAMS, SESSIONS = (
    [textwrap.dedent(text) for text in re.findall(rf":: {language}\n((?:\n| .*\n)+)", PAGE)]
    for language in ("python", "console")
)


@pytest.mark.parametrize("number", range(len(PROGRAMS)))
def test_a_program(number, tmp_path):
    runs = re.findall(r"\$ mpiexec -n (\d) python (.*)\n([^$]*)", SESSIONS[number])
    assert runs and len(PROGRAMS) == len(SESSIONS)
    for ranks, command, shown in runs:
        (tmp_path / command.split()[0]).write_text(PROGRAMS[number])
        assert succeed(int(ranks), *command.split(), cwd=tmp_path).strip() == shown.strip()
