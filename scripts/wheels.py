"""Download into `wheels/` what the GPU report needs on a Linux machine that has no network.

    python -m scripts.wheels 3.12 installed.txt

The arguments are that machine's Python, and what `pip list --format freeze` prints there.
"""

import argparse
import shutil
import subprocess
import sys
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

ROOT = Path(__file__).resolve().parents[1]
GLIBC = 35  # 2.35, as in Ubuntu 22.04


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("python")
    parser.add_argument("installed", type=Path)
    args = parser.parse_args()
    # A build's tag, as in torch==2.11.0+cu130, is unknown to the index.
    installed = [line.partition("+")[0] for line in args.installed.read_text().split()]
    present = set(map(_name, installed))
    tested = (ROOT / "constraints.txt").read_text().splitlines()[1:]
    pinned = [*installed, *(line for line in tested if _name(line) not in present)]

    resolve = ["uv", "pip", "compile", "--quiet", "--no-header", "--no-annotate", "pyproject.toml"]
    resolve += ["--extra", "test", "--extra", "quantize", "--constraints", "-"]
    resolve += ["--python-version", args.python, "--python-platform", f"x86_64-manylinux_2_{GLIBC}"]
    needed = _module(*resolve, given="\n".join(pinned)).split()
    missing = [line for line in needed if _name(line) not in present]

    shutil.rmtree(ROOT / "wheels", ignore_errors=True)
    download = ["pip", "download", "--quiet", "--no-deps", "--only-binary", ":all:", "-d", "wheels"]
    download += ["--python-version", args.python, "--platform", "manylinux2014_x86_64"]
    download += [f"--platform=manylinux_2_{minor}_x86_64" for minor in range(17, GLIBC + 1)]
    if missing:
        _module(*download, *missing)
    size = sum(wheel.stat().st_size for wheel in ROOT.glob("wheels/*.whl"))
    print(f"wheels/ has {len(missing)} wheels, of {size / 2**20:.0f} MiB in all.")


def _name(requirement: str) -> str:
    return canonicalize_name(Requirement(requirement).name)


def _module(*command: str, given: str = "") -> str:
    options = {"cwd": ROOT, "input": given, "text": True, "stdout": subprocess.PIPE, "check": True}
    return subprocess.run([sys.executable, "-m", *command], **options).stdout


if __name__ == "__main__":
    main()
