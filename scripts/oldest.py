"""Prints pip constraints that hold the product's dependencies at their lower bounds."""

import re
import tomllib
from pathlib import Path

_EXTRAS = ("worker", "server", "onnx", "torch", "cuda")


def main() -> None:
    project = tomllib.loads((Path(__file__).parent.parent / "pyproject.toml").read_text())[
        "project"
    ]
    optional = (line for extra in _EXTRAS for line in project["optional-dependencies"][extra])
    for requirement in (*project["dependencies"], *optional):
        if bound := re.match(r"([\w-]+)(?:\[.*\])?>=([\d.]+)", requirement):
            print(f"{bound[1]}=={bound[2]}")


if __name__ == "__main__":
    main()
