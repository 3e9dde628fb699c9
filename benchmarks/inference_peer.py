"""transformers with PEFT, scoring, replying and merging. Prints its figures as JSON.

`seconds` is the time after the imports. `work` is the loss, or the characters of the replies.
"""

import argparse
import json
import time
from pathlib import Path

import stock_only  # noqa: F401
import torch
from judge import divided
from peft import PeftModel
from tasks import lines
from transformers import AutoModelForCausalLM, DynamicCache, PreTrainedTokenizerFast
from workloads import write_jsonl

from tunesmith.backends import memory
from tunesmith.backends.devices import DTYPES


def load(name: object, args: argparse.Namespace):
    return AutoModelForCausalLM.from_pretrained(name, dtype=DTYPES[args.precision])


def tuned(base, args: argparse.Namespace):
    """Merging takes a moment, and then makes each forward pass faster."""
    model = PeftModel.from_pretrained(base, args.adapter, autocast_adapter_dtype=not args.unmerged)
    return model if args.unmerged else model.merge_and_unload()


def batches(items: list, size: int) -> list[list]:
    return [items[start : start + size] for start in range(0, len(items), size)]


def loss(model, tokenizer, args: argparse.Namespace) -> float:
    """The mean over the answers' tokens. Rows are sorted by length, and only answers get logits."""
    rows = [divided(row, tokenizer) for row in lines(args.data)]
    rows.sort(key=lambda row: len(row[0]) + len(row[1]))
    total, stock = 0.0, model.get_base_model() if isinstance(model, PeftModel) else model
    for batch in batches(rows, args.batch):
        # Padding is on the right, where causal attention needs no mask for it.
        ids = torch.zeros(len(batch), sum(map(len, batch[-1])), dtype=torch.long)
        is_answer = torch.zeros_like(ids, dtype=torch.bool)
        for number, (prompt, answer) in enumerate(batch):
            ids[number, : len(prompt + answer)] = torch.tensor(prompt + answer)
            is_answer[number, len(prompt) : len(prompt + answer)] = True
        hidden = stock.model(ids[:, :-1], use_cache=False).last_hidden_state
        logits = stock.lm_head(hidden[is_answer[:, 1:]]).float()
        total += torch.nn.functional.cross_entropy(logits, ids[is_answer], reduction="sum").item()
    return total / sum(len(answer) for _, answer in rows)


def evaluate(tokenizer, args: argparse.Namespace) -> float:
    return loss(tuned(load(args.model, args), args), tokenizer, args)


def compare(tokenizer, args: argparse.Namespace) -> float:
    """The base, and then the adapter on the same weights."""
    base = load(args.model, args)
    loss(base, tokenizer, args)
    return loss(tuned(base, args), tokenizer, args)


def predict(tokenizer, args: argparse.Namespace) -> int:
    """Rows are sorted by length, so that there is little padding."""
    model = tuned(load(args.model, args), args)
    rows = sorted(lines(args.data), key=lambda row: len(row["question"]))
    for batch in batches(rows, args.batch):
        chats = [[{"role": "user", "content": row["question"]}] for row in batch]
        inputs = tokenizer.apply_chat_template(
            chats, add_generation_prompt=True, padding=True, return_tensors="pt"
        )
        written = model.generate(**inputs, max_new_tokens=args.max_new_tokens, do_sample=False)
        new = written[:, inputs["input_ids"].shape[1] :]
        replies = tokenizer.batch_decode(new, skip_special_tokens=True)
        for row, reply in zip(batch, replies, strict=True):
            row["prediction"] = reply
    write_jsonl(args.output, rows)
    return sum(len(row["prediction"].strip()) for row in rows)


def chat(tokenizer, args: argparse.Namespace) -> int:
    """Each row is a turn of one conversation, whose KV cache is kept between turns."""
    model, turns = tuned(load(args.model, args), args), []
    cache, cached_ids = DynamicCache(config=model.config), []
    for row in lines(args.data):
        turns.append({"role": "user", "content": row["question"]})
        ids = tokenizer.apply_chat_template(turns, add_generation_prompt=True)["input_ids"]
        differing = (n for n, (a, b) in enumerate(zip(cached_ids, ids, strict=False)) if a != b)
        if stale := len(cached_ids) - next(differing, len(cached_ids)):
            cache.crop(-stale)  # a reply can be tokenised differently from how it was written
        options = {"max_new_tokens": args.max_new_tokens, "do_sample": False}
        (written,) = model.generate(torch.tensor([ids]), past_key_values=cache, **options).tolist()
        cached_ids = written[:-1]
        reply = tokenizer.decode(written[len(ids) :], skip_special_tokens=True)
        turns.append({"role": "assistant", "content": reply})
    return sum(len(turn["content"].strip()) for turn in turns[1::2])


def export(tokenizer, args: argparse.Namespace) -> None:
    """With `--check`, the model before merging and the files read back each run one prompt."""
    model = PeftModel.from_pretrained(load(args.model, args), args.adapter)
    ids = tokenizer("What is the capital of France?", return_tensors="pt").input_ids
    before = model(ids).logits if args.check else None
    model.merge_and_unload().save_pretrained(args.output)
    tokenizer.save_pretrained(args.output)
    if args.check:
        print((load(args.output, args)(ids).logits - before).abs().max().item())


def main() -> None:
    jobs = {job.__name__: job for job in (evaluate, compare, predict, chat, export)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("job", choices=jobs)
    parser.add_argument("model")
    parser.add_argument("adapter")
    parser.add_argument("data", type=Path, nargs="?")
    parser.add_argument("-o", dest="output", type=Path)
    parser.add_argument("--precision", default="fp32")
    parser.add_argument("--batch", type=int, default=1, help="rows in one forward pass")
    parser.add_argument("--max-new-tokens", type=int)
    parser.add_argument("--unmerged", action="store_true", help="faster for a few tokens")
    parser.add_argument("--check", action="store_true")
    args, started = parser.parse_args(), time.monotonic()
    memory.keep_freed_pages(args.job != "export")  # tunesmith's setting helps transformers too
    tokenizer = PreTrainedTokenizerFast.from_pretrained(args.model, padding_side="left")
    with torch.inference_mode():
        work = jobs[args.job](tokenizer, args)
    print(json.dumps({"seconds": time.monotonic() - started, "work": work}))


if __name__ == "__main__":
    main()
