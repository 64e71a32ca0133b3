"""Write the bundle: the source, the packages that such a machine lacks, and its `run` script."""

import argparse
import re
import shutil
import subprocess
import sys
import tempfile
import tomllib
from pathlib import Path

ROOT = Path(__file__).parents[2]
MOST_BYTES = 50 << 20

_SOURCES = ("tuner", "tests", "benchmarks", "examples", "scripts", "pyproject.toml")
_TOO_LARGE = ("llvmlite", "numpy", "scipy")  # the machine must have these
_OF_THE_TESTS = ("hypothesis", "pytest")
_OF_PYCUDA = ("mako", "nvidia-cuda-runtime-cu12==12.0.*", "pytools", "setuptools", "wheel")
_PLATFORMS = ("manylinux_2_28", "manylinux2014", "manylinux1")


def pip(*arguments: object) -> None:
    subprocess.run([sys.executable, "-m", "pip", "--quiet", *map(str, arguments)], check=True)


def download_wheels(folder: Path, python: str, machine: str) -> None:
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    wanted = [name for name in project["dependencies"] if not name.startswith(_TOO_LARGE)]
    target = [f"--platform={name}_{machine}" for name in _PLATFORMS] + [
        f"--python-version={python}"
    ]
    pip(
        "download",
        "--only-binary=:all:",
        *target,
        "-d",
        folder,
        *wanted,
        *_OF_THE_TESTS,
        *_OF_PYCUDA,
    )
    for name in _TOO_LARGE:
        for wheel in folder.glob(f"{name}-*"):
            wheel.unlink()


def download_pycuda(folder: Path) -> None:
    script = (ROOT / "scripts" / "install-pycuda").read_text()
    (version,) = re.findall(r"^version=(.*)", script, re.MULTILINE)
    pip("download", "--no-deps", "--no-binary=pycuda", "-d", folder, f"pycuda=={version}")


def copy_sources(folder: Path) -> None:
    folder.mkdir()
    for name in _SOURCES:
        if (ROOT / name).is_dir():
            shutil.copytree(
                ROOT / name, folder / name, ignore=shutil.ignore_patterns("__pycache__")
            )
        else:
            shutil.copy(ROOT / name, folder)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", type=Path, default=ROOT / "build" / "gpu-bundle")
    parser.add_argument("--python", default="3.12", help="the version on that machine")
    parser.add_argument("--machine", default="x86_64", choices=["x86_64", "aarch64"])
    arguments = parser.parse_args()
    output = arguments.output
    if output.exists() and any(output.iterdir()) and not (output / "wheels").is_dir():
        sys.exit(f"{output} holds something else than a bundle")
    with tempfile.TemporaryDirectory() as temporary:
        draft = Path(temporary)
        download_wheels(draft / "wheels", arguments.python, arguments.machine)
        download_pycuda(draft)
        copy_sources(draft / "source")
        shutil.copy(Path(__file__).with_name("run.py"), draft / "run")
        (draft / "run").chmod(0o755)
        size = sum(path.stat().st_size for path in draft.rglob("*") if path.is_file())
        if size > MOST_BYTES:
            sys.exit(f"the bundle would take {size >> 20} MiB, and may take {MOST_BYTES >> 20}")
        shutil.rmtree(output, ignore_errors=True)
        shutil.copytree(draft, output)
        output.chmod(0o755)
    print(f"wrote {output}, {size / 2**20:.0f} MiB; there, run `python3 run --minutes 9`")


main()
