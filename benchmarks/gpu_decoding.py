"""Decoding speed on one device, with and without recorded steps, for the GPU report."""

import argparse
import statistics
import time

import numpy as np

from tunesmith.config import DeviceOptions, ReplyOptions
from tunesmith.data.tokenize.tokenizer import Tokenizer
from tunesmith.inference.engine import LoadedModel
from tunesmith.inference.generator import Generator, Room
from tunesmith.inference.request import Request
from tunesmith.inference.ticket import Ticket
from tunesmith.models.targets import find_target
from tunesmith.setup.preprocessing import chat_format

ROWS = (1, 32)
PROMPT, NEW = 256, 32  # tokens; the prompts have from half as many up to that


def tokens_per_second(generator: Generator, tokenizer: Tokenizer, rows: int) -> float:
    """By the median step that has all rows, which leaves out prefilling and recording."""
    random, options = np.random.default_rng(0), ReplyOptions.parse({"max_new_tokens": NEW})
    for length in random.integers(PROMPT // 2, PROMPT, rows):
        generator.add(
            Ticket(Request(random.integers(0, 256, length).tolist(), [], options), tokenizer)
        )
    seconds = []
    while generator:
        start = time.perf_counter()
        if len(generator.step()) == rows:  # a step ends with the host reading its tokens
            seconds.append(time.perf_counter() - start)
    return rows / statistics.median(seconds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("model", "device", "precision"):
        parser.add_argument(name)
    args = parser.parse_args()
    target, longest = find_target(args.model), PROMPT + NEW
    options = DeviceOptions.parse({"device": args.device, "precision": args.precision})
    tokenizer = chat_format(target).tokenizer
    with LoadedModel(target, options).for_evaluation(longest, max(ROWS) * longest) as placed:
        for rows in ROWS:
            # Only weights that are resident are recorded.
            rooms = (
                Room(rows * longest, rows, longest, is_resident) for is_resident in (True, False)
            )
            fast, slow = (
                tokens_per_second(Generator.of(*placed, room), tokenizer, rows) for room in rooms
            )
            print(
                f"batch of {rows:<3} {fast:,.0f} tokens/s with recorded steps, {slow:,.0f} without"
            )


if __name__ == "__main__":
    main()
