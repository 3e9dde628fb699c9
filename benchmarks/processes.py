"""Running each measurement in a fresh process."""

import json
import subprocess
import sys
from pathlib import Path

HERE = Path(__file__).parent
GIB = 2**30


def run_json(*command: object, python: str = sys.executable) -> dict:
    """Run Python with these arguments, and read the last line that it prints."""
    done = subprocess.run([python, *map(str, command)], capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stderr)
    return json.loads(done.stdout.splitlines()[-1])


def train(model: object, data: Path, output: Path, flags: str) -> dict:
    command = ["-m", "tunesmith", "train", model, data, "-o", output, "--overwrite", "--json"]
    return run_json(*command, "--device", "cpu", "--samples", 0, "--preserve", 0, *flags.split())
