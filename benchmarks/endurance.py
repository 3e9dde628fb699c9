"""Runs that are killed at random moments, and memory over a long run on mixed lengths."""

import argparse
import logging
import multiprocessing
import random
import statistics
import tempfile
import time
from collections import Counter
from pathlib import Path

import psutil
from workloads import read_chats

import tunesmith
from tunesmith.progress import ProgressTask

SMALL = {"hidden_size": 64, "intermediate_size": 192, "num_hidden_layers": 2}
SMALL |= {"num_attention_heads": 4, "num_key_value_heads": 4, "head_dim": 16}
USUAL = {"device": "cpu", "precision": "fp32", "batch_size": 4, "samples": 0, "eval_every": 0}


def small_model(rows: list[dict], work: Path) -> Path:
    new = {"architecture": SMALL, "vocab_size": 1024, "max_length": 2048, "max_steps": 1}
    return tunesmith.train("llama-10m", rows, output=work / "base", **USUAL | new).path / "model"


def train_and_export(model: Path, data: Path, run: Path, method: str) -> None:
    """What a user does, the first time or after a crash."""
    logging.getLogger("tunesmith").addHandler(logging.NullHandler())
    if (run / "config.yaml").exists():
        done = tunesmith.resume(run)
    else:
        often = {"max_steps": 10, "checkpoint_every": 1, "keep_checkpoints": 1, "method": method}
        done = tunesmith.train(model, data, output=run, **USUAL | often)
    done.export(run.with_suffix(".export"), overwrite=True)


def phase_of(run: Path) -> str:
    if (run / "summary.json").exists():
        return "exporting"
    if not (run / "config.yaml").exists():
        return "starting"
    saved = [path.name for path in run.glob("checkpoints/*")]
    return "saving or pruning" if len(saved) > 1 or "partial" in str(saved) else "training"


def kills(model: Path, data: Path, work: Path, count: int) -> None:
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(
        [
            "tunesmith.api.launch",
            "tunesmith.api.train",
            "tunesmith.api.resume",
            "tunesmith.api.export",
            "transformers.models.llama.modeling_llama",
        ]
    )

    def attempt(run: Path, method: str, seconds: float | None) -> bool:
        """Returns whether it was killed."""
        process = context.Process(target=train_and_export, args=(model, data, run, method))
        process.start()
        process.join(seconds)
        process.kill()
        process.join()
        assert process.exitcode in (0, -9)
        return process.exitcode != 0

    def weights(run: Path) -> bytes:
        return (run.with_suffix(".export") / "model.safetensors").read_bytes()

    attempt(work / "warm", "lora", None)  # fills the caches
    seconds = {}
    for method in ("lora", "full"):
        began = time.monotonic()
        attempt(work / method, method, None)
        seconds[method] = time.monotonic() - began
    rng, phases, same = random.Random(0), Counter(), 0
    while phases.total() < count:
        method, run = rng.choice(["lora", "full"]), Path(tempfile.mkdtemp(dir=work), "run")
        duration, whole = seconds[method], work / method
        if attempt(run, method, rng.uniform(0, duration)):
            phases[phase_of(run)] += 1
            assert not run.with_suffix(".export").exists() or weights(run) == weights(whole)
            train_and_export(model, data, run, method)
            same += weights(run) == weights(whole)
    print(f"{same} of {count} ended with the same bytes. Killed while: {dict(phases)}")


def memory(model: Path, data: Path, work: Path, steps: int) -> None:
    held = []

    class Watcher(logging.Handler):
        def emit(self, record: logging.LogRecord) -> None:
            if isinstance(record.msg, ProgressTask) and record.msg.name == "Training":
                held.append(psutil.Process().memory_info().rss / 2**20)

    logger = logging.getLogger("tunesmith")
    logger.addHandler(Watcher())
    logger.setLevel(logging.DEBUG)
    tunesmith.train(model, data, output=work / "long", max_steps=steps, **USUAL)
    tenths = [held[n * steps // 10 :][: steps // 10] for n in range(10)]
    print("Median MiB in each tenth:", *(f"{statistics.median(part):.0f}" for part in tenths))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="Self-Instruct's seed tasks")
    parser.add_argument("--kills", type=int, default=100)
    parser.add_argument("--steps", type=int, default=2000)
    args = parser.parse_args()
    logging.getLogger("tunesmith").addHandler(logging.NullHandler())
    with tempfile.TemporaryDirectory() as scratch:
        work = Path(scratch)
        model = small_model(read_chats(args.data), work)
        if args.kills:
            kills(model, args.data, work, args.kills)
        if args.steps:
            memory(model, args.data, work, args.steps)


if __name__ == "__main__":
    main()
