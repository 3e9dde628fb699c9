"""SmolVLM-256M-Instruct on images of formulas. Stock transformers is the judge.

python benchmarks/images.py DATA FOLDER speed [--size 512] [--rows 200] --trl='--batch 8'
python benchmarks/images.py DATA FOLDER quality [--flags='--max-image-size 512']
python benchmarks/images.py DATA FOLDER score [--size 512]

In `speed` the sides take turns, from one adapter and in one order, and tunesmith's cache is empty.
"""

import argparse
import json
import os
import shutil
import statistics
import sys
import time
from pathlib import Path

import stock_only  # noqa: F401
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from PIL import Image
from processes import GIB, HERE, run_json
from rapidfuzz.distance.Levenshtein import distance
from tasks import Rows, lines
from transformers import AutoModelForImageTextToText, AutoProcessor
from workloads import write_jsonl

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
SETTINGS = {"epochs": 3, "batch_size": 8, "learning_rate": 5e-4, "schedule": "linear", "warmup": 0}
SETTINGS |= {"shuffle": False, "eval_fraction": 0, "samples": 0, "checkpoint_every": 0}
MOST_NEW_TOKENS = 160


def formulas(data: Path, split: str) -> Rows:
    folder = data.resolve() / "latex_images"
    rows = lines(folder / f"latex_{split}.jsonl")
    return [row | {"images": [str(folder / name) for name in row["images"]]} for row in rows]


def stock(name: object = MODEL, adapter: Path | None = None) -> torch.nn.Module:
    model = AutoModelForImageTextToText.from_pretrained(name, dtype=torch.float32)
    return PeftModel.from_pretrained(model, adapter).merge_and_unload() if adapter else model


def asked(processor: object, rows: Rows, answer: str = "") -> dict:
    question = rows[0]["messages"][0]["content"].removeprefix("<image>")
    turn = {"role": "user", "content": [{"type": "image"}, {"type": "text", "text": question}]}
    text = processor.apply_chat_template([turn], add_generation_prompt=True) + answer
    images = [[Image.open(row["images"][0]).convert("RGB")] for row in rows]
    options = {"padding": True, "padding_side": "left", "return_tensors": "pt"}
    return processor(text=[text] * len(rows), images=images, **options)


@torch.no_grad()
def held_out_loss(model: torch.nn.Module, processor: object, rows: Rows) -> float:
    losses = []
    for row in rows:
        answer = f" {row['messages'][1]['content']}<end_of_utterance>"
        inputs, count = asked(processor, [row], answer), len(processor.tokenizer.encode(answer))
        scores = model(**inputs, logits_to_keep=count + 1).logits[0, :-1].log_softmax(-1)
        losses.append(-scores.gather(1, inputs["input_ids"][0, -count:, None]))
    return torch.cat(losses).mean().item()


def speed(args: argparse.Namespace) -> None:
    data = write_jsonl(args.folder / "rows.jsonl", formulas(args.data, "train")[: args.rows])
    torch.manual_seed(0)
    lora = LoraConfig(r=16, lora_alpha=32, target_modules=r".*text_model.*_proj")
    get_peft_model(stock(), lora).save_pretrained(start := args.folder / "start")
    settings = SETTINGS | {
        "preserve": 0,
        "max_image_size": args.size,
        "initial_adapter": str(start),
    }
    (config := args.folder / "config.json").write_text(json.dumps(settings))
    os.environ["TUNESMITH_CACHE"] = str(cache := args.folder / "cache")
    ours = ["-m", "tunesmith", "train", MODEL, data, "--config", config, "--json", "--overwrite"]
    peer = [HERE / "trl_images_peer.py", MODEL, data, config]
    commands = {"tunesmith": ours} | {f"TRL {flags}": [*peer, *flags.split()] for flags in args.trl}
    results = {name: [] for name in commands}
    for _ in range(args.rounds):
        shutil.rmtree(cache / "tokens", ignore_errors=True)
        for name, command in commands.items():
            began = time.monotonic()
            found = run_json(*command, "-o", args.folder / name)
            results[name].append(found | {"whole_seconds": time.monotonic() - began})
            print(name, f"{found['train_seconds']:.1f} s", file=sys.stderr)

    processor, test = AutoProcessor.from_pretrained(MODEL), formulas(args.data, "test")[: args.rows]
    processor.image_processor.size = {"longest_edge": args.size}
    for name, runs in results.items():
        training, whole, peak = (
            statistics.median(run[key] for run in runs)
            for key in ("train_seconds", "whole_seconds", "peak_memory_bytes")
        )
        loss = held_out_loss(stock(adapter=args.folder / name / "adapter"), processor, test)
        print(f"{name}: {training:.1f} s of {whole:.1f} s, {peak / GIB:.2f} GiB, loss {loss:.4f}")


def error_rates(model: torch.nn.Module, processor: object, rows: Rows, replies_to: Path) -> str:
    answers, replies = [row["messages"][1]["content"] for row in rows], []
    for start in range(0, len(rows), 10):
        inputs = asked(processor, rows[start : start + 10])
        ids = model.generate(**inputs, max_new_tokens=MOST_NEW_TOKENS, do_sample=False)
        new = ids[:, inputs["input_ids"].shape[1] :]
        replies += map(str.strip, processor.batch_decode(new, skip_special_tokens=True))
    replies_to.write_text(json.dumps(list(zip(answers, replies, strict=True)), indent=1))
    rates = [
        sum(map(distance, map(tidy, replies), map(tidy, answers))) / len(tidy("".join(answers)))
        for tidy in (str, lambda text: "".join(text.split()))
    ]
    return f"character error rate {rates[0]:.1%}, or {rates[1]:.1%} without spaces"


def score(args: argparse.Namespace) -> None:
    """The adapter in FOLDER, or the base model if there is none."""
    processor, adapter = AutoProcessor.from_pretrained(MODEL), args.folder / "adapter"
    processor.image_processor.size = {"longest_edge": args.size}
    model, test = stock(adapter=adapter if adapter.exists() else None), formulas(args.data, "test")
    print(error_rates(model, processor, test, args.folder / "replies.json"))


def quality(args: argparse.Namespace) -> None:
    """The command with no flags, unless FOLDER has its run already, and then its export."""
    run, export = args.folder / "run", args.folder / "export"
    data, test = args.data / "latex_images/latex_train.jsonl", formulas(args.data, "test")
    if not run.exists():
        run_json("-m", "tunesmith", "train", MODEL, data, "-o", run, "--json", *args.flags.split())
    run_json("-m", "tunesmith", "export", run, "-o", export, "--json", "--overwrite")
    summary = json.loads((run / "summary.json").read_text())
    print({key: value for key, value in summary.items() if "memory" in key or "seconds" in key})
    processor = AutoProcessor.from_pretrained(export)
    print(error_rates(stock(export), processor, test, args.folder / "replies.json"))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="The folder of public datasets.")
    parser.add_argument("folder", type=Path)
    parser.add_argument("what", choices=["speed", "quality", "score"])
    parser.add_argument("--size", type=int, default=2048, help="the longer side of an image")
    parser.add_argument("--rows", type=int, default=200)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--trl", action="append", default=[], help="flags for the peer")
    parser.add_argument("--flags", default="", help="for `tunesmith train`")
    args = parser.parse_args()
    args.folder.mkdir(parents=True, exist_ok=True)
    {"speed": speed, "quality": quality, "score": score}[args.what](args)


if __name__ == "__main__":
    main()
