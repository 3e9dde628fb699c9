"""One page about this machine's GPU, with the most informative sections first.

It needs no network and no data, and leaves out what it cannot finish in `--minutes`. Its models are
random, in the shapes of real ones, and the largest takes 16 GB in the temporary folder. Libraries
that this Python lacks are installed for the time being from `wheels/`, if that folder is there.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
LONGEST_SHARE = 0.5  # of the time, so that a section which hangs leaves some for the others


def use_this_clone(site: Path) -> None:
    """Have this process and its children import the clone's tunesmith, and the carried wheels."""
    if wheels := sorted((ROOT / "wheels").glob("*.whl")):
        options = ["--quiet", "--no-index", "--no-deps", "--no-compile", "--target", site]
        subprocess.run([sys.executable, "-m", "pip", "install", *options, *wheels], check=True)
    paths = [str(ROOT / "src"), str(site)]
    sys.path[1:1] = paths
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [*paths, os.getenv("PYTHONPATH")]))
    os.environ |= {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}


def main(work: Path) -> None:
    began = time.monotonic()
    use_this_clone(work / "site")
    from gpu_sections import SECTIONS, Bench, UnfinishedError

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=SECTIONS, default=list(SECTIONS))
    parser.add_argument("--minutes", type=float, default=9.5)
    parser.add_argument("--rows", type=int, default=8, help="sequences in a step")
    parser.add_argument("--length", type=int, default=2048, help="tokens in a sequence")
    parser.add_argument("--small", action="store_true", help="take small models of the same kinds")
    parser.add_argument("--device", default="auto", help="cuda or mps; cpu only tries this script")
    args = parser.parse_args()
    seconds, missing = 60 * args.minutes, []
    bench = Bench(work, args.device, args.rows, args.length, args.small, began + seconds)
    if bench.device == "cpu" and args.device != "cpu":
        sys.exit("torch finds no GPU here. `tunesmith doctor` says why.")

    print("# tunesmith GPU report\n", *(f"    {line}" for line in bench.machine()), sep="\n")
    for name in args.only:
        share = 1 if name == args.only[-1] else LONGEST_SHARE
        bench.deadline = min(began + seconds, time.monotonic() + share * seconds)
        if time.monotonic() >= bench.deadline:
            missing.append(name)
            continue
        title, measure = SECTIONS[name]
        print(f"\n## {title}", flush=True)
        try:
            for line in measure(bench):
                print(f"    {line}", flush=True)
        except UnfinishedError as reason:
            print(f"    Not measured: {reason}", flush=True)
            missing.append(name)
    print(f"\nThis took {(time.monotonic() - began) / 60:.1f} minutes.")
    if missing:
        print(f"For what is missing, run it again with --only {' '.join(missing)}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(Path(folder))
