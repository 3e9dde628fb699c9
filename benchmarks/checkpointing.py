"""Each worker's peak memory and traffic while four save and resume a sharded full tune (Linux).

Real workers on gloo train a random model for two steps, and then resume it for two more. The
kernel's high-water mark is reset as each phase begins.
"""

import argparse
import json
import os
import resource
import tempfile
from collections import defaultdict
from functools import wraps
from pathlib import Path

import psutil
import transformers
from random_models import SHAPES, SMALL, random_model

import tunesmith
from tunesmith import storage
from tunesmith.backends.memory import peak_resident_bytes
from tunesmith.distributed import local
from tunesmith.runs import checkpoints
from tunesmith.training.checkpointer import Checkpointer
from tunesmith.training.step import TrainStep

MIB = 2**20
# A step holds the embeddings whole, so small ones leave a checkpoint the least room.
SHAPES["qwen3-54m"] = transformers.Qwen3Config(**SMALL | {"vocab_size": 8192})
PHASES = {
    "a step": (TrainStep, "run"),
    "saving a checkpoint": (Checkpointer, "save_checkpoint"),
    "checking a checkpoint": (checkpoints, "newest"),
    "resuming": (Checkpointer, "restore"),
    "saving the result": (Checkpointer, "save_result"),
}
usual_work = local._work


def measured(phase: str, function):
    @wraps(function)
    def run(*arguments):
        Path("/proc/self/clear_refs").write_text("5")
        before = psutil.Process().io_counters()
        result = function(*arguments)
        after = psutil.Process().io_counters()
        figures = [peak_resident_bytes(), after.write_chars - before.write_chars]
        figures.append(after.read_chars - before.read_chars)
        with Path(os.environ["FIGURES"]).open("a") as file:
            print(json.dumps([phase, *figures]), file=file)
        return result

    return run


def measured_work(*arguments: str) -> None:
    """A worker's usual program, under a cap on its memory."""
    resource.setrlimit(resource.RLIMIT_DATA, (int(os.environ["CAP"]),) * 2)
    for phase, (owner, name) in PHASES.items():
        setattr(owner, name, measured(phase, getattr(owner, name)))
    usual_work(*arguments)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shape", nargs="?", choices=SHAPES, default="qwen3-54m")
    parser.add_argument("--devices", type=int, default=4)
    parser.add_argument("--cap", type=float, default=2, help="GiB of data for each worker")
    asked = parser.parse_args()

    measured_work.__module__, local._work = Path(__file__).stem, measured_work
    paths = [str(Path(__file__).parent), os.environ.get("PYTHONPATH")]
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
    os.environ["CAP"] = str(int(asked.cap * 2**30))
    with tempfile.TemporaryDirectory() as scratch:
        work, rows = Path(scratch), [{"text": f"Row {n} is short."} for n in range(16)]
        os.environ["FIGURES"] = str(figures := work / "figures.jsonl")
        options = {"method": "full", "shard": True, "devices": asked.devices, "device": "cpu"}
        options |= {"batch_size": asked.devices, "eval_fraction": 0, "samples": 0, "preserve": 0}
        options |= {"max_steps": 2, "checkpoint_every": 2, "precision": "fp32"}
        run = tunesmith.train(random_model(asked.shape, work), rows, output=work / "run", **options)
        tunesmith.resume(run.path, max_steps=4)
        files = (run.path / "checkpoints/step-4").rglob("*.safetensors")
        print(f"A checkpoint: {storage.format_bytes(sum(file.stat().st_size for file in files))}")
        found = defaultdict(list)
        for phase, *values in map(json.loads, figures.read_text().splitlines()):
            found[phase].append(values)

    print("| Most MiB of any worker | Peak memory | Written or sent | Read, and not mapped |")
    for phase in PHASES:
        most = (f"{max(column) / MIB:,.0f}" for column in zip(*found[phase], strict=True))
        print(f"| {phase} | {' | '.join(most)} |")


if __name__ == "__main__":
    main()
