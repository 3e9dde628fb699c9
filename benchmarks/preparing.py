"""How fast data is prepared, against TRL and the bare tokenizer, and how that scales.

Each measurement is a fresh process with an empty cache. Its time leaves out imports.
"""

import argparse
import itertools
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil
from processes import GIB

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
MB = 10**6


def chats(questions: Path) -> Iterator[str]:
    """Numbered, so that no row repeats another."""
    rows = [json.loads(line) for line in questions.read_text("utf-8").splitlines()]
    for number, row in enumerate(itertools.cycle(rows)):
        turns = [
            ("user", f"{number}. {row['question']}"),
            ("assistant", f"{number}. {row['answer']}"),
        ]
        yield json.dumps({"messages": [{"role": r, "content": text} for r, text in turns]}) + "\n"


def fill(path: Path, parts: Iterator[str], size: int) -> Path:
    with path.open("w", encoding="utf-8") as file:
        while size > 0:
            size -= file.write(next(parts)[: max(size, 2**16)])
    return path


def ours(data: str, work: str) -> float:
    from tunesmith import prepare

    prepare(MODEL, [{"text": "a"}], f"{work}/imports")  # transformers imports classes on first use
    began = time.monotonic()
    prepare(MODEL, data, f"{work}/prepared", code=False)
    return time.monotonic() - began


def trl(data: str, work: str) -> float:
    """At its fastest: on all cores, with each chat rendered once and no answer masked."""
    import stock_only  # noqa: F401
    from datasets import load_dataset
    from transformers import AutoModelForCausalLM, PreTrainedTokenizerFast
    from trl import SFTConfig, SFTTrainer

    model = AutoModelForCausalLM.from_pretrained(MODEL)
    count = os.cpu_count()
    config = SFTConfig(work, max_length=2048, dataset_num_proc=count, use_cpu=True, bf16=False)
    began = time.monotonic()
    rows = load_dataset("json", data_files=data, split="train", cache_dir=work)
    tokenizer = PreTrainedTokenizerFast.from_pretrained(MODEL)
    SFTTrainer(model, config, train_dataset=rows, processing_class=tokenizer)
    return time.monotonic() - began


def bare(data: str, work: str, size: str) -> float:
    """Only the batch call without offsets, on all cores, with the text already in memory."""
    from tokenizers import Tokenizer

    tokenizer, text = Tokenizer.from_pretrained(MODEL), Path(data).read_text("utf-8")
    parts = [text[start : start + int(size)] for start in range(0, len(text), int(size))]
    batch = 2**22 // int(size)
    began = time.monotonic()
    for start in range(0, len(parts), batch):
        for encoded in tokenizer.encode_batch_fast(parts[start : start + batch]):
            encoded.ids  # noqa: B018
    return time.monotonic() - began


def measure(*arguments: object) -> tuple[float, float]:
    """Seconds, and the peak of the resident memory of a process and its workers, in GiB."""
    function, data, *more = map(str, arguments)
    with tempfile.TemporaryDirectory() as work, tempfile.TemporaryFile("w+") as said:
        environment = os.environ | {"TUNESMITH_CACHE": work, "HF_UPDATE_DOWNLOAD_COUNTS": "0"}
        command = [sys.executable, __file__, "--child", function, data, work, *more]
        child, peak = psutil.Popen(command, stdout=said, stderr=said, env=environment), 0
        while child.poll() is None:
            with suppress(psutil.Error):
                peak = max(peak, sum(p.memory_info().rss for p in [child, *child.children()]))
            with suppress(psutil.TimeoutExpired, subprocess.TimeoutExpired):
                child.wait(0.1)
        said.seek(0)
        lines = said.read().splitlines()
    if child.returncode:
        sys.exit("\n".join(lines))
    return float(next(x for x in lines if x.startswith("seconds")).split()[1]), peak / GIB


def race(runners: dict[str, tuple], repeats: int) -> None:
    """The first is ours, and is compared with the fastest of the others."""
    times = {name: [] for name in runners}
    for _ in range(repeats):
        for name, arguments in runners.items():
            times[name].append(measure(*arguments)[0])
    first, *others = map(statistics.median, times.values())
    for name, seconds in times.items():
        print(
            f"{name}: {statistics.median(seconds):.1f} s ({min(seconds):.1f} to {max(seconds):.1f})"
        )
    print(f"Speed against the fastest other: {min(others) / first:.2f}\n", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("targets", nargs="+", choices=["chats", "text", "scale"])
    parser.add_argument("--questions", type=Path, required=True, help="JSONL: question, answer")
    parser.add_argument("--text", type=Path, required=True, help="only `scale` repeats it")
    parser.add_argument("--repeats", type=int, default=3)
    args = parser.parse_args()
    pages = itertools.repeat(args.text.read_text("utf-8"))
    with tempfile.TemporaryDirectory() as folder:
        rows, text = Path(folder, "chats.jsonl"), Path(folder, "text.txt")
        if "chats" in args.targets:
            rows.write_text("".join(itertools.islice(chats(args.questions), 100_000)))
            race({"tunesmith": ("ours", rows), "TRL": ("trl", rows)}, args.repeats)
        if "text" in args.targets:
            text.write_text(next(pages), "utf-8")
            peers = {f"tokenizer, texts of {n:,}": ("bare", text, n) for n in (2**11, 2**16)}
            race({"tunesmith": ("ours", text)} | peers, args.repeats)
        if "scale" in args.targets:
            for path, parts in ((rows, chats(args.questions)), (text, pages)):
                small, large = (measure("ours", fill(path, parts, n * MB)) for n in (50, 500))
                print(
                    f"{path.name}, 50 to 500 MB: {small[0]:.1f} to {large[0]:.1f} s "
                    f"({large[0] / small[0]:.1f} times), {small[1]:.2f} to {large[1]:.2f} GiB "
                    f"({large[1] / small[1] - 1:+.0%})",
                    flush=True,
                )


if __name__ == "__main__":
    if sys.argv[1:2] == ["--child"]:
        print("\nseconds", globals()[sys.argv[2]](*sys.argv[3:]))
    else:
        main()
