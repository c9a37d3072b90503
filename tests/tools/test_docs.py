"""The Python examples of each page form one program, and it runs on 4 ranks."""

import re
import textwrap

import pytest
from launching import EMULATOR, ROOT, code, succeed

PAGES = [ROOT / "README.rst", *sorted((ROOT / "docs").glob("*.rst"))]
PAGES.remove(ROOT / "docs" / "tutorial.rst")  # its programs are separate: see launched/


def blocks(page, language):
    found = re.findall(rf"^\.\. code-block:: {language}\n((?:\n| .*\n)+)", page.read_text(), re.M)
    return [textwrap.dedent(block).strip() for block in found]


@pytest.mark.parametrize("page", [p for p in PAGES if blocks(p, "python")], ids=lambda p: p.name)
def test_the_examples_run(page, tmp_path):
    quiet = "sys.stdout = open(os.devnull, 'w') if hs.get_rank() else sys.stdout"
    output = succeed(4, *code("\n".join([quiet, *blocks(page, "python")])), cwd=tmp_path)
    for shown in blocks(page, "text"):
        assert shown in output


@pytest.mark.emulator
def test_the_gpu_benchmark_runs_on_the_emulator():
    text = "from benchmarks.gpu import gpu; assert len(list(gpu(side=32, rounds=1))) == 13"
    succeed(2, *code(text), env=EMULATOR)
