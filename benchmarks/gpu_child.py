"""The GPU report's measurements, of which each takes a process: `machine`, `kernels` or `train`."""

import json
import logging
import statistics
import sys
from logging.handlers import BufferingHandler

import torch

import tunesmith
from tunesmith.backends.devices import choose_compute

WARM_STEPS = 2


def machine(device: str) -> None:
    compute = choose_compute(device, "auto", torch.bfloat16)
    found = {"device": compute.device.type, "precision": compute.precision}
    found |= {"name": compute.backend.describe(), "free": compute.backend.free_bytes()}
    print(json.dumps(found | {"cuda": torch.version.cuda or torch.version.hip}))


def kernels(device: str, shape: str) -> None:
    from random_models import SHAPES

    from tunesmith.backends.kernels import check_kernels
    from tunesmith.models.forward.base import sizes_of

    logging.disable()  # the table has each fault
    compute = choose_compute(device, "auto", torch.bfloat16)
    for check in check_kernels(compute.backend, compute.dtype, sizes_of(SHAPES[shape])):
        timing = f"{check.speedup:.2f} times as fast" if check.speedup else "not timed"
        print(f"  {check.operation:<16} {check.name:<23} {check.fault or f'right, {timing}'}")


def train(model: str, data: str, output: str, given: str) -> None:
    """A run's speed and memory, beside what `plan` said of them."""
    options, warnings = json.loads(given), BufferingHandler(1000)
    warnings.setLevel(logging.WARNING)
    plan = tunesmith.plan(model, data, **options)
    logging.getLogger("tunesmith").addHandler(warnings)
    run = tunesmith.train(model, data, output=output, overwrite=True, **options)
    lines = map(json.loads, (run.path / "metrics.jsonl").read_text().splitlines())
    steps = [line for line in lines if "tokens_per_second" in line][WARM_STEPS:]
    found = {"speed": statistics.median(step["tokens_per_second"] for step in steps)}
    found["seconds"] = statistics.median(x["tokens"] / x["tokens_per_second"] for x in steps)
    found |= {"planned_seconds": plan.step_seconds, "path": run.summary.path}
    found |= {"bytes": run.summary.peak_memory_bytes}
    found |= {"planned_bytes": run.summary.planned_memory_bytes}
    print(json.dumps(found | {"warnings": [record.getMessage() for record in warnings.buffer]}))


if __name__ == "__main__":
    {"machine": machine, "kernels": kernels, "train": train}[sys.argv[1]](*sys.argv[2:])
