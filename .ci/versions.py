"""Prints the versions that ``make test-conda`` and ``make test-lowest`` install.

versions.py newest-python < JSON    the newest Python among the builds of a micromamba search
versions.py lowest-python           the lowest Python that setup.cfg allows
versions.py lowest [EXTRA ...]      the requirements and those extras, pinned to their lower bounds
"""

import configparser
import json
import re
import sys
from pathlib import Path


def newest_python(search: dict) -> str:
    """The solver would not choose it: it prefers a later rebuild for an older Python."""
    builds = " ".join(package["build"] for package in search["result"]["pkgs"])
    minors = [int(minor) for minor in re.findall(r"py3(\d+)h", builds)]
    if not minors:
        sys.exit("the search has found no build for any Python")
    return f"3.{max(minors)}"


def pinned(requirement: str) -> str:
    found = re.fullmatch(r"([\w.-]*)>=([\d.]+)(,.*)?", requirement)
    if not found:
        sys.exit(f"setup.cfg gives {requirement!r} no lower bound of the form name>=version")
    return f"{found[1]}=={found[2]}"


def main() -> None:
    setup = configparser.ConfigParser()
    setup.read(Path(__file__).parent.parent / "setup.cfg")
    match sys.argv[1:]:
        case ["newest-python"]:
            print(newest_python(json.load(sys.stdin)))
        case ["lowest-python"]:
            print(pinned(setup["options"]["python_requires"]).removeprefix("=="))
        case ["lowest", *extras]:
            lists = [setup["options.extras_require"][extra] for extra in extras]
            lists.append(setup["options"]["install_requires"])
            print(*map(pinned, " ".join(lists).split()), sep="\n")
        case _:
            sys.exit(__doc__)


if __name__ == "__main__":
    main()
