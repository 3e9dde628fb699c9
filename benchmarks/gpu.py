"""One page about this machine's GPU: its tests, its kernels, and the speed of LoRA and decoding.

It needs no network and no data, and leaves out what it cannot finish in `--minutes`. Its models are
random, in Qwen3's shapes, and the largest takes 16 GB in the temporary folder while it is measured.
"""

import argparse
import json
import os
import platform
import random
import shutil
import statistics
import string
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from importlib import metadata
from pathlib import Path

import psutil
import torch
from processes import GIB, HERE
from random_models import SHAPES, random_model

from tunesmith.backends.devices import Compute, choose_compute
from tunesmith.backends.kernels import check_kernels
from tunesmith.models.build import build_skeleton
from tunesmith.models.forward.base import sizes_of

H100_TARGETS = {"qwen3-0.6b": 60_000, "qwen3-1.7b": 40_000, "qwen3-8b": 14_000}  # tokens a second
STEPS, WARM_STEPS = 7, 2
TESTS_SHARE = 0.45  # of the time


class UnfinishedError(Exception):
    """Why a measurement is missing from the page."""


def python(*arguments: object, deadline: float) -> subprocess.CompletedProcess:
    """Run Python in a fresh process, which is ended with its children at `deadline`."""
    command = [sys.executable, *map(str, arguments)]
    streams = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with subprocess.Popen(command, cwd=HERE.parent, text=True, **streams) as child:
        try:
            printed, _ = child.communicate(timeout=max(0, deadline - time.monotonic()))
        except subprocess.TimeoutExpired:
            for process in psutil.Process(child.pid).children(recursive=True):
                process.kill()
            child.kill()
            printed = child.communicate()[0] + "\nout of time; try a larger --minutes"
    return subprocess.CompletedProcess(command, child.returncode, printed.strip())


def output_of(*arguments: object, deadline: float) -> list[str]:
    """The lines that a process prints, if it succeeds."""
    done = python(*arguments, deadline=deadline)
    if done.returncode:
        raise UnfinishedError(" ".join(done.stdout.splitlines()[-2:])[-300:])
    return done.stdout.splitlines()


def machine(compute: Compute) -> Iterator[str]:
    free = compute.backend.free_bytes() / GIB
    name = compute.backend.describe()
    yield f"{name}, {free:.0f} GiB free, {compute.precision}"
    yield f"{platform.platform()}, Python {platform.python_version()}, CUDA {torch.version.cuda}"
    wanted = ("tunesmith", "torch", "triton", "transformers", "peft", "bitsandbytes")
    installed = {one.name.lower(): one.version for one in metadata.distributions()}
    yield ", ".join(f"{name} {installed.get(name, 'absent')}" for name in wanted)


def device_tests(deadline: float) -> Iterator[str]:
    workers = min(6, os.cpu_count() // 2)
    options = [
        "--on-device",
        "-m",
        "not hosts",
        "--quiet",
        "--tb=no",
        "-rfE",
        "--numprocesses",
        workers,
    ]
    lines = python("-m", "pytest", *options, deadline=deadline).stdout.splitlines()
    yield from [line for line in lines if line.startswith(("FAILED", "ERROR"))][:15]
    yield from lines[-1:] if " in " in lines[-1] else lines[-6:]


def kernels(compute: Compute, shape: str) -> Iterator[str]:
    verdicts = check_kernels(compute.backend, compute.dtype, sizes_of(SHAPES[shape]))
    for verdict in verdicts:
        timing = f"{verdict.speedup:.2f} times plain torch" if verdict.speedup else "not timed"
        outcome = verdict.fault or f"right, {timing}"
        yield f"{verdict.operation:<16} {verdict.name:<17} {outcome}"
    if not verdicts:
        yield "None: only CUDA has kernels to choose from."


def ours(model: Path, compute: Compute, rows: int, length: int, deadline: float) -> dict:
    """Train with the real command, and read the speed and memory from its run folder."""
    letters = random.Random(0).choices(string.ascii_letters + " ", k=(STEPS + 1) * rows * length)
    (data := model / "data.txt").write_text("".join(letters))  # a byte is a token
    flags = f"--batch-size {rows} --max-length {length} --max-steps {STEPS} --rank 16 --samples 0"
    flags += f" --eval-fraction 0 --device {compute.device.type} --precision {compute.precision}"
    run = model / "run"
    output_of("-m", "tunesmith", "train", model, data, "-o", run, *flags.split(), deadline=deadline)
    steps = [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]
    speeds = [step["tokens_per_second"] for step in steps[WARM_STEPS:]]
    return json.loads((run / "summary.json").read_text()) | {"speed": statistics.median(speeds)}


def model_of(shape: str, work: Path, compute: Compute, deadline: float) -> Path:
    stored = 2 * sum(weight.numel() for weight in build_skeleton(SHAPES[shape]).parameters())
    if time.monotonic() + stored / 2e8 > deadline:  # at a slow disk's rate
        raise UnfinishedError("out of time; try a larger --minutes")
    if 1.2 * stored > compute.backend.free_bytes():
        raise UnfinishedError("too large for this device to hold")
    if 1.2 * stored > shutil.disk_usage(tempfile.gettempdir()).free:
        raise UnfinishedError("too large for the temporary folder; set TMPDIR")
    return random_model(shape, work)


def speed(model: Path, compute: Compute, rows: int, length: int, deadline: float) -> Iterator[str]:
    shape = model.name
    run = ours(model, compute, rows, length, deadline)
    target = f" (target on an H100: {H100_TARGETS[shape]:,})" if shape in H100_TARGETS else ""
    yield f"tunesmith  {run['speed']:,.0f} tokens/s{target}"
    peak, planned = run["peak_memory_bytes"] / GIB, run["planned_memory_bytes"] / GIB
    yield f"           {run['path']} path, {peak:.1f} GiB against a plan of {planned:.1f}"
    precision = "fp32" if compute.precision == "int16" else compute.precision  # PEFT's nearest
    arguments = (model, compute.device.type, precision, rows, length)
    printed = output_of(HERE / "peft_peer.py", *arguments, deadline=deadline)
    peer = json.loads(next(line for line in reversed(printed) if line.startswith("{")))
    yield f"PEFT       {peer['tokens_per_second']:,.0f} tokens/s, {peer['setting']}"
    yield f"ratio      {run['speed'] / peer['tokens_per_second']:.2f} (target: 1.5)"


def decoding(model: Path, compute: Compute, deadline: float) -> Iterator[str]:
    """Any warning is shown too, since it says why a step was not recorded."""
    arguments = (model, compute.device.type, compute.precision)
    yield from output_of(HERE / "gpu_decoding.py", *arguments, deadline=deadline)[-6:]


def show(title: str, lines: Iterator[str]) -> None:
    print(f"\n## {title}", flush=True)
    try:
        for line in lines:
            print(f"    {line}", flush=True)
    except UnfinishedError as reason:
        print(f"    Not measured: {reason}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="auto", help="cuda or mps; cpu only tries this script")
    parser.add_argument("--shapes", nargs="+", choices=SHAPES, default=list(H100_TARGETS))
    parser.add_argument("--rows", type=int, default=8, help="sequences in a step")
    parser.add_argument("--length", type=int, default=2048, help="tokens in a sequence")
    parser.add_argument("--minutes", type=float, default=9.5)
    args = parser.parse_args()
    os.environ |= {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}
    began, seconds = time.monotonic(), 60 * args.minutes
    deadline = began + seconds
    compute = choose_compute(args.device, "auto", torch.bfloat16)
    if compute.device.type == "cpu" and args.device != "cpu":
        sys.exit("torch finds no GPU here. `tunesmith doctor` says why.")

    print("# tunesmith GPU report")
    show("Machine", machine(compute))
    show("Device tests", device_tests(began + TESTS_SHARE * seconds))
    show(f"Kernels, at the sizes of {args.shapes[-1]}", kernels(compute, args.shapes[-1]))
    for shape in args.shapes:
        with tempfile.TemporaryDirectory() as work:
            try:
                model = model_of(shape, Path(work), compute, deadline)
            except UnfinishedError as reason:
                show(shape, iter([f"Not measured: {reason}"]))
                continue
            lines = speed(model, compute, args.rows, args.length, deadline)
            show(f"{shape}: LoRA rank 16, {args.rows} x {args.length:,} tokens a step", lines)
            show(f"{shape}: greedy decoding", decoding(model, compute, deadline))
    print(f"\nThis took {(time.monotonic() - began) / 60:.1f} minutes.")


if __name__ == "__main__":
    main()
