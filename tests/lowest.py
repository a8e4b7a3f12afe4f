"""Print what `make test-lowest` installs: each dependency at its lower bound, Hydra and the test tools."""

import re
import tomllib
from pathlib import Path


def requirements(pyproject):
    project = tomllib.loads(pyproject)["project"]
    pins = []
    for dependency in project["dependencies"]:
        if not (bound := re.fullmatch(r"([\w.-]+)>=([\d.]+)(,.*)?", dependency)):
            raise ValueError(f"{dependency!r} has no lower bound to test. Write it as NAME>=VERSION.")
        pins.append(f"{bound[1]}=={bound[2]}")
    return [*pins, "hydra-core==1.3.*", *project["optional-dependencies"]["test"]]


if __name__ == "__main__":
    print(*requirements((Path(__file__).parents[1] / "pyproject.toml").read_text()), sep="\n")
