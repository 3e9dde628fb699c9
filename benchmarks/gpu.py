"""LoRA on a GPU, against transformers with PEFT under TRL. It needs no network and no data.

The model is random, in Llama-3-8B's shape, and takes 15 GiB in WORK. A byte is a token.
"""

import argparse
import os
import random
import string
from pathlib import Path

import speed
from random_models import SHAPES, random_model


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("work", type=Path)
    parser.add_argument("--shape", choices=SHAPES, default="llama-3-8b")
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--rows", type=int, default=320)
    parser.add_argument("--repeats", type=int, default=1)
    parser.add_argument("--trl", default="--batch 4", help="flags for trl_peer.py")
    args = parser.parse_args()
    os.environ["HF_HUB_OFFLINE"] = "1"
    rng = random.Random(0)
    lengths = [min(2000, int(rng.lognormvariate(5.8, 0.7))) for _ in range(args.rows)]
    rows = [{"text": "".join(rng.choices(string.ascii_letters + " ", k=n))} for n in lengths]
    settings = speed.SETTINGS | {"device": args.device, "precision": "bf16", "batch_size": 16}
    model = random_model(args.shape, args.work)
    speed.compare(model, rows, [], settings, args.trl, [], args.repeats)


if __name__ == "__main__":
    main()
