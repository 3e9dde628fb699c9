"""Many greedy replies, as evaluation and `teach` write them, against transformers' `generate`."""

import argparse
import statistics
import time
from pathlib import Path

import transformers
from speed import MODEL
from workloads import read_chats

from tunesmith.backends.devices import DTYPES
from tunesmith.config import DeviceOptions, ReplyOptions
from tunesmith.inference import batched, generate
from tunesmith.inference.engine import LoadedModel
from tunesmith.models.targets import find_target
from tunesmith.setup.preprocessing import chat_format

NEW = 48


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--rows", type=int, default=64)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--precision", default="auto", help="tunesmith's")
    parser.add_argument("--peer-precision", default="fp32", choices=["fp32", "bf16"])
    args = parser.parse_args()
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL, padding_side="left")
    chats = [row["prompt"] for row in read_chats(args.data)]
    prompts = tokenizer.apply_chat_template(chats, add_generation_prompt=True)["input_ids"]
    prompts = sorted([ids for ids in prompts if len(ids) <= 128][: args.rows], key=len)
    stock = transformers.AutoModelForCausalLM.from_pretrained(
        MODEL, dtype=DTYPES[args.peer_precision]
    )
    target = find_target(MODEL)
    chat, loaded = (
        chat_format(target),
        LoadedModel(target, DeviceOptions.parse({"precision": args.precision})),
    )
    options = ReplyOptions.parse({"max_new_tokens": NEW})

    def ours(rows: list[list[int]]) -> list[str]:
        requests = [generate.Request(ids, chat.stop_ids, options) for ids in rows]
        return [str(reply) for reply in batched.write_all(loaded, chat.tokenizer, requests)]

    def theirs(size: int) -> list[str]:
        replies = []
        for start in range(0, len(prompts), size):
            batch = tokenizer.pad({"input_ids": prompts[start : start + size]}, return_tensors="pt")
            written = stock.generate(**batch, max_new_tokens=NEW, do_sample=False)
            new = written[:, batch["input_ids"].shape[1] :]
            replies += tokenizer.batch_decode(new, skip_special_tokens=True)
        return replies

    ours(prompts[:1])  # loads the weights; the allocator setting then serves both sides
    arms = {"tunesmith": lambda: ours(prompts)}
    arms |= {f"generate, {size} at once": lambda size=size: theirs(size) for size in (32, 64)}
    seconds, replies = {name: [] for name in arms}, {}
    for _ in range(args.repeats):
        for name, arm in arms.items():
            began = time.perf_counter()
            replies[name] = [reply.strip() for reply in arm()]
            seconds[name].append(time.perf_counter() - began)
    for name, taken in seconds.items():
        same = sum(a == b for a, b in zip(replies[name], replies["tunesmith"], strict=True))
        print(
            f"{name}: {statistics.median(taken):.1f} s ({min(taken):.1f} to {max(taken):.1f}), "
            f"{same} of {len(prompts)} replies the same"
        )


if __name__ == "__main__":
    main()
