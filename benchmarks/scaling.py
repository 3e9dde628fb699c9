"""Two one-thread workers against one: speed on uneven chats, and memory when they shard."""

import argparse
import os
import statistics
import tempfile
from pathlib import Path

from processes import GIB, train
from workloads import read_chats, write_jsonl

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
USUAL = "--precision fp32 --eval-fraction 0 --checkpoint-every 0 --no-shuffle --epochs 1"


def speed(chats: list[dict], work: Path, repeats: int) -> None:
    data = write_jsonl(work / "rows.jsonl", chats[:64])
    rates = {1: [], 2: []}
    for _ in range(repeats):
        for devices, found in rates.items():
            run = train(MODEL, data, work / "run", f"{USUAL} --batch-size 16 --devices {devices}")
            found.append(run["tokens"] / run["train_seconds"])
    for devices, found in rates.items():
        print(f"{devices}: {statistics.median(found):.0f} ({min(found):.0f} to {max(found):.0f})")
    shares = [two / (2 * one) for one, two in zip(*rates.values(), strict=True)]
    print("Of twice the speed of one:", ", ".join(f"{share:.0%}" for share in shares))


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
