"""Planned against measured peak memory, over mixes of model, length, method and lever.

    python benchmarks/memory_plans.py tinyshakespeare.txt --work DIR

The text is cut into examples of each length. Each mix takes two steps in a fresh process.
"""

import argparse
from pathlib import Path

from processes import GIB, train
from random_models import SHAPES, random_model

MODELS = {
    "135M": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "360M": "HuggingFaceTB/SmolLM2-360M-Instruct",
    "gpt2": "gpt2",
}
# Model, length, examples in a step, budget in GiB, flags.
MIXES = [
    ("135M", 256, 3, None, ""),
    ("135M", 512, 1, None, "--precision fp32"),
    ("135M", 1024, 1, 1.1, ""),
    ("135M", 512, 1, None, "--method full"),
    ("135M", 256, 1, 1.8, "--path plain"),
    ("360M", 256, 1, 1.3, "--quantize nf4 --dropout 0.1"),
    ("gpt2", 1024, 1, 1.5, ""),
    ("gemma2-small", 1024, 1, 2.0, ""),
    ("gemma4-small", 1024, 1, None, ""),
    ("qwen3.5-200m", 256, 4, None, ""),
    ("qwen3.5-200m", 1024, 1, 2.0, ""),
    ("lfm2-small", 512, 2, None, ""),
    ("granite4-small", 512, 1, None, ""),
    ("qwen3-moe-small", 512, 2, None, ""),
    ("qwen3-moe-small", 512, 2, 1.6, "--quantize nf4"),
    ("gpt-oss-small", 512, 1, None, ""),
]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("text", type=Path)
    parser.add_argument("--work", type=Path, required=True, help="keeps the random models")
    parser.add_argument("--only", type=int, nargs="*", default=range(len(MIXES)))
    args = parser.parse_args()
    args.work.mkdir(parents=True, exist_ok=True)
    data = args.work / "text.txt"
    data.write_text(args.text.read_text()[:40_000])

    print("| Model | Tokens | Flags | Budget | Planned | Measured | Error |\n" + "| --- " * 7 + "|")
    errors, over = [], 0
    for name, length, batch, budget, flags in (MIXES[number] for number in args.only):
        model = random_model(name, args.work) if name in SHAPES else MODELS[name]
        usual = f"--max-length {length} --batch-size {batch} --max-steps 2 --eval-fraction 0"
        usual += " --no-shuffle"
        usual += f" --memory {budget}GiB" if budget else ""
        run = train(model, data, args.work / "run", f"{usual} {flags}")
        planned, measured = run["planned_memory_bytes"] / GIB, run["peak_memory_bytes"] / GIB
        errors.append(planned / measured - 1)
        over += measured > (budget or measured)
        print(
            f"| {name} | {batch} x {length} | {flags and f'`{flags}`'} | {budget or 'free'} "
            f"| {planned:.2f} | {measured:.2f} | {errors[-1]:+.1%} |",
            flush=True,
        )
    print(f"\nErrors from {min(errors):+.1%} to {max(errors):+.1%}; {over} over budget.")


if __name__ == "__main__":
    main()
