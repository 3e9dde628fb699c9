"""Two one-thread workers against one: speed on uneven chats, and memory when they shard."""

import argparse
import os
import statistics
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from processes import GIB, train
from workloads import read_chats, write_jsonl

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
STEPS = 20
USUAL = "--eval-fraction 0 --no-shuffle --epochs 1"


def speed(chats: list[dict], work: Path, repeats: int) -> None:
    """Two runs that never meet show what two cores give here, when they share caches or a core."""
    data = write_jsonl(work / "rows.jsonl", (2 * chats)[: STEPS * 16])

    def rate(devices: int, name: str = "run") -> float:
        flags = f"{USUAL} --batch-size 16 --checkpoint-every 0 --devices {devices}"
        run = train(MODEL, data, work / name, flags)
        return run["tokens"] / run["train_seconds"]

    with ThreadPoolExecutor(2) as pool:
        rounds = [(rate(1), rate(2)) for _ in range(repeats)]
        apart = sum(pool.map(rate, (1, 1), "ab"))
    names = ("One worker", "Two workers")
    for name, found in zip(names, zip(*rounds, strict=True), strict=True):
        print(f"{name}: {statistics.median(found):.0f} ({min(found):.0f} to {max(found):.0f})")
    print("Of twice the speed of one:", *(f"{two / (2 * one):.0%}" for one, two in rounds))
    print(f"Two separate runs at once: {apart:.0f}")


def memory(chats: list[dict], work: Path) -> None:
    """The checkpoint is in the peak. What a worker holds is read from its tensors."""
    data = write_jsonl(work / "rows.jsonl", chats[:8])
    for method, flags in [
        ("full", "--devices 1"),
        ("full", "--devices 2 --no-shard"),
        ("full", "--devices 2 --shard"),
        ("lora", "--devices 2 --shard"),
    ]:
        options = f"{USUAL} --batch-size 4 --checkpoint-every 2 --method {method} {flags}"
        options += " --precision fp32"
        run = train(MODEL, data, work / "run", options)
        planned, peak = run["planned_memory_bytes"] / GIB, run["peak_memory_bytes"] / GIB
        print(
            f"{method} {flags}: weights and state {run['state_bytes'] / GIB:.3f} GiB, planned "
            f"{planned:.2f}, peak {peak:.2f} ({planned / peak - 1:+.1%})"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="Self-Instruct's seed tasks")
    parser.add_argument("measures", nargs="+", choices=["speed", "memory"])
    parser.add_argument("--repeats", type=int, default=3)
    args = parser.parse_args()
    os.environ["OMP_NUM_THREADS"] = "1"
    with tempfile.TemporaryDirectory() as scratch:
        if "speed" in args.measures:
            speed(read_chats(args.data), Path(scratch), args.repeats)
        if "memory" in args.measures:
            memory(read_chats(args.data), Path(scratch))


if __name__ == "__main__":
    main()
