"""Hardware that this installation of torch or Python leaves unused, and how to mend that."""

import os
import platform
import shutil
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import torch

_QUERY = ("nvidia-smi", "--query-gpu=name,compute_cap,driver_version", "--format=csv,noheader")
_SECONDS = 10  # that a command may take
# From torch's support matrix: CUDA 13 builds need a Turing GPU or a later one, and driver 580.
# CUDA 12.6 builds end with Hopper, and with torch 2.14.
_TURING, _BLACKWELL, _CUDA_13_DRIVER = 7.5, 10.0, 580
_LAST_WITH_CUDA_12 = "2.14.0"
_CARDS = Path("/sys/class/drm")
_AMD, _INTEL = "0x1002", "0x8086"  # PCI vendors
_INTELS_BUILT_IN = "0000:00:02.0"  # the address of the GPU inside an Intel CPU
_LEAST_CARD_BYTES = 6 * 2**30  # the GPU inside an AMD CPU has less, unless it is meant to compute
_ROCM = "Install torch's ROCm build, as https://pytorch.org/get-started/locally/ says."


class Shortfall(NamedTuple):
    """Something that keeps a device out of use."""

    problem: str
    remedy: str


def idle_gpu() -> Shortfall | None:
    """What keeps torch from a GPU that this machine has and the user has not hidden."""
    if torch.cuda.is_available():
        return None if has_kernels() else _without_kernels()
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return None
    return _idle_nvidia() or next(filter(None, map(_idle_other, _CARDS.glob("card?/device"))), None)


def has_kernels() -> bool:
    """Whether this torch was compiled for the GPU. If not, it still calls the GPU available."""
    built = torch.cuda.get_arch_list()
    if torch.version.hip:  # a name such as gfx11-generic stands for a family that it does not list
        own = torch.cuda.get_device_properties().gcnArchName.partition(":")[0]
        return own in built or not built or any("generic" in name for name in built)
    major, minor = torch.cuda.get_device_capability()

    def runs(name: str) -> bool:
        """Machine code runs on later chips of its generation, and PTX on every later one."""
        kind, _, version = name.partition("_")
        made_for = divmod(int(version.rstrip("af")), 10)
        return made_for <= (major, minor) and (kind == "compute" or made_for[0] == major)

    return not built or any(map(runs, built))


def _without_kernels() -> Shortfall:
    problem = f"this build of torch has no kernels for the {torch.cuda.get_device_name()}"
    if torch.version.hip:
        return Shortfall(problem, "Install a build of torch for it, from AMD's ROCm pages.")
    major, minor = torch.cuda.get_device_capability()
    driver = _number(_output_of(*_QUERY).rpartition(", ")[2].partition(".")[0])
    return Shortfall(problem, _install_advice(major + minor / 10, driver))


def _idle_other(card: Path) -> Shortfall | None:
    """The shortfall of an AMD or Intel card, by its folder in Linux's sysfs."""

    def read(name: str) -> str:
        return (card / name).read_text().strip() if (card / name).exists() else ""

    if read("vendor") == _AMD and _number(read("mem_info_vram_total")) >= _LEAST_CARD_BYTES:
        if torch.version.hip:
            remedy = "Join the groups `render` and `video`, and check HIP_VISIBLE_DEVICES."
            return Shortfall("torch cannot open the AMD GPU", remedy)
        return Shortfall("this build of torch is not for ROCm, so the AMD GPU is idle", _ROCM)
    if read("vendor") == _INTEL and card.resolve().name != _INTELS_BUILT_IN:
        problem = "tunesmith cannot use Intel's GPUs, so this machine's is idle"
        return Shortfall(problem, "Pass --device cpu to train here without this notice.")
    return None


def _idle_nvidia() -> Shortfall | None:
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
