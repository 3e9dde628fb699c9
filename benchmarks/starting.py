"""Seconds from the command to its first step, less the import of torch and transformers."""

import argparse
import compileall
import json
import statistics
import tempfile
import time
from pathlib import Path

from processes import HERE, run_json
from speed import MODEL, SETTINGS
from workloads import read_chats, write_jsonl

import tunesmith

IMPORTS = """
import sys, time
sys.modules["bitsandbytes"] = None
import torch
from transformers import AutoModelForCausalLM, LlamaForCausalLM
print(time.monotonic())
"""
# The command as it is, but for a line that is printed when the first pack reaches the model.
OURS = """
import os, sys, time
import tunesmith.cli
tunesmith.cli._api("train")
import tunesmith.api.launch
from tunesmith.training.step import TrainStep
TrainStep.accumulate = lambda *_: print(time.monotonic(), flush=True) or os._exit(0)
tunesmith.cli.main(sys.argv[1:])
"""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--repeats", type=int, default=3)
    args = parser.parse_args()
    compileall.compile_dir(Path(tunesmith.__file__).parent, quiet=1)  # as pip does on installing
    with tempfile.TemporaryDirectory() as scratch:
        work = Path(scratch)
        data, config = write_jsonl(work / "rows.jsonl", read_chats(args.data)[:2]), work / "c.json"
        config.write_text(json.dumps(SETTINGS))
        train = ["train", MODEL, data, "--config", config, "--overwrite", "-o", work / "run"]
        peer = [HERE / "trl_peer.py", MODEL, data, config, "-o", work / "trl"]
        arms = {
            "imports": lambda: run_json("-c", IMPORTS),
            "tunesmith": lambda: run_json("-c", OURS, *train),
            "TRL": lambda: run_json(*peer)["began"],
        }
        seconds = {name: [] for name in arms}
        for _ in range(args.repeats + 1):
            for name, arm in arms.items():
                began = time.monotonic()
                seconds[name].append(arm() - began)
    imports = statistics.median(seconds.pop("imports")[1:])  # the first round fills the caches
    print(f"The imports: {imports:.1f} s")
    for name, taken in seconds.items():
        low, middle, high = (f(taken[1:]) - imports for f in (min, statistics.median, max))
        print(f"{name}: {middle:.1f} s ({low:.1f} to {high:.1f})")


if __name__ == "__main__":
    main()
