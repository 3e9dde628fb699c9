"""Hardware that this installation of torch or Python leaves unused, and how to mend that."""

import os
import platform
import shutil
import subprocess
import sys
from typing import NamedTuple

import torch

_QUERY = ("nvidia-smi", "--query-gpu=name,compute_cap,driver_version", "--format=csv,noheader")
_SECONDS = 10  # that a command may take
# From torch's support matrix: CUDA 13 builds need a Turing GPU or a later one, and driver 580.
# CUDA 12.6 builds end with Hopper, and with torch 2.14.
_TURING, _BLACKWELL, _CUDA_13_DRIVER = 7.5, 10.0, 580
_LAST_WITH_CUDA_12 = "2.14.0"


class Shortfall(NamedTuple):
    """Something that keeps a device out of use."""

    problem: str
    remedy: str


def idle_gpu() -> Shortfall | None:
    """What keeps torch from an NVIDIA GPU that the driver reports and the user has not hidden."""
    if torch.cuda.is_available() or os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return None
    fields = _output_of(*_QUERY).partition("\n")[0].strip().rsplit(", ", 2)
    if len(fields) < 3:
        return None
    name, capability, driver = fields[0], _number(fields[1]), _number(fields[2].partition(".")[0])
    install = _install_advice(capability, driver)
    if torch.version.cuda is None:
        return Shortfall(f"this build of torch is CPU-only, so the {name} is idle", install)
    return Shortfall(
        f"this build of torch is for CUDA {torch.version.cuda}, and cannot use the {name} with "
        f"driver {fields[2]}",
        f"Check CUDA_VISIBLE_DEVICES. {install}",
    )


def emulated_python() -> Shortfall | None:
    """The shortfall of an x86 Python that runs on Apple silicon, if this is one."""
    is_x86_mac = platform.system() == "Darwin" and platform.machine() == "x86_64"
    if not (is_x86_mac and _output_of("sysctl", "-n", "hw.optional.arm64") == "1"):
        return None
    return Shortfall(
        f"{sys.executable} is built for x86, and runs under Rosetta on Apple silicon",
        "Install an arm64 Python, and make the virtual environment again with it.",
    )


def _install_advice(capability: float, driver: float) -> str:
    """The command for a CUDA build of this torch. Its `+cu` tag makes pip replace a CPU build."""
    version, build, first = torch.__version__.partition("+")[0], "cu130", "Install"
    if 0 < capability < _TURING or (driver < _CUDA_13_DRIVER and capability < _BLACKWELL):
        build = "cu126"
        version = _LAST_WITH_CUDA_12 if torch.__version__ >= "2.15" else version
    elif driver < _CUDA_13_DRIVER:
        first = f"Update the NVIDIA driver to {_CUDA_13_DRIVER} or later, and install"
    return (
        f"{first} a CUDA build that suits it: "
        f"pip install torch=={version}+{build} --index-url https://download.pytorch.org/whl/{build}"
    )


def _number(text: str) -> float:
    try:
        return float(text)
    except ValueError:  # nvidia-smi writes [N/A]
        return 0


def _output_of(*command: str) -> str:
    """A command's standard output, or "" if it is missing or fails."""
    if not (program := shutil.which(command[0])):
        return ""
    arguments = [program, *command[1:]]
    try:
        output = subprocess.check_output(arguments, stderr=subprocess.DEVNULL, timeout=_SECONDS)
    except (OSError, subprocess.SubprocessError):
        return ""
    return output.decode(errors="replace").strip()
