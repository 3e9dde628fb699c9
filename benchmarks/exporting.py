"""Export's time and memory for a 7B-shaped model, against merging with PEFT and then saving."""

import argparse
import shutil
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil
from processes import GIB
from random_models import random_adapter, random_model

PEFT = """
import sys
sys.modules["bitsandbytes"] = None
import peft, torch, transformers
base = transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1], dtype=torch.bfloat16)
peft.PeftModel.from_pretrained(base, sys.argv[2]).merge_and_unload().save_pretrained(sys.argv[3])
"""


def measure(name: str, output: Path, *command: object) -> None:
    """Until the files are on the disk. Children, such as llama.cpp, are counted apart."""
    began, own, children = time.monotonic(), 0, 0
    process = psutil.Popen([sys.executable, *map(str, command)], stdout=subprocess.DEVNULL)
    while process.poll() is None:
        with suppress(psutil.Error, TypeError):
            status = Path(f"/proc/{process.pid}/status").read_text().partition("VmHWM:")[2]
            own = max(own, int((status.split() or [0])[0]) * 1024)
            children = max(children, sum(c.memory_info().rss for c in process.children()))
        time.sleep(0.1)
    if process.returncode:
        sys.exit(f"{name} failed")
    subprocess.run(["sync", "-f", output], check=True)
    seconds = time.monotonic() - began
    print(
        f"{name}: {seconds:.0f} s, {own / GIB:.2f} GiB, children {children / GIB:.2f}", flush=True
    )
    shutil.rmtree(output)


def main() -> None:
    arms = {
        "hf": "--to hf --dtype bf16",
        "gguf": "--to gguf",
        "gguf-unchecked": "--to gguf --no-check",
        "q8_0": "--to gguf --quantize q8_0",
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("work", type=Path, help="it takes 26 GiB")
    parser.add_argument("arms", nargs="+", choices=["peft", *arms])
    args = parser.parse_args()
    base, output = random_model("llama-2-7b", args.work), args.work / "exported"
    adapter = random_adapter(base, args.work / "adapter")
    for arm in args.arms:
        ours = ["-m", "tunesmith", "export", adapter, "-o", output, *arms.get(arm, "").split()]
        measure(arm, output, *(["-c", PEFT, base, adapter, output] if arm == "peft" else ours))


if __name__ == "__main__":
    main()
