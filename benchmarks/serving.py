"""`serve` under load from OpenAI's client: many clients against one, and dropped streams.

python benchmarks/serving.py DATA speed|endurance [--target RUN]
"""

import argparse
import re
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import openai
import psutil
from tasks import lines

CLIENTS = 16


def ask(client: openai.OpenAI, text: str, limit: int, drop: bool = False) -> tuple[str, int]:
    """A streamed reply, and its tokens. One that is dropped is closed after its first piece."""
    options = {"max_tokens": limit, "stream": True, "stream_options": {"include_usage": True}}
    messages, reply = [{"role": "user", "content": text}], ""
    with client.chat.completions.create(model="", messages=messages, **options) as stream:
        for chunk in stream:
            if chunk.usage:
                return reply, chunk.usage.completion_tokens
            reply += chunk.choices[0].delta.content or ""
            if drop and reply:
                return reply, 0
    raise RuntimeError("A stream ended without its usage.")


def speed(client: openai.OpenAI, prompts: list[str], _: psutil.Process) -> None:
    """Each client asks again as soon as it has its reply, so requests arrive in mid-batch."""
    ask(client, "Hello", 8)
    for _ in range(3):
        rates, replies = [], []
        for clients, some in ((1, prompts[:CLIENTS]), (CLIENTS, prompts[: 4 * CLIENTS])):
            began = time.perf_counter()
            with ThreadPoolExecutor(clients) as pool:
                replies.append(list(pool.map(lambda text: ask(client, text, 64), some)))
            rates.append(sum(tokens for _, tokens in replies[-1]) / (time.perf_counter() - began))
        same = sum(map(tuple.__eq__, *replies))
        print(
            f"One client: {rates[0]:.1f} tokens/s; {CLIENTS}: {rates[1]:.1f}, or "
            f"{rates[1] / rates[0]:.1f} times. {same} of {CLIENTS} replies are the same.",
            flush=True,
        )


def endurance(client: openai.OpenAI, prompts: list[str], server: psutil.Process) -> None:
    """1,000 requests. Every tenth asks for a long reply and drops it. Any error ends the run."""

    def one(number: int) -> tuple[str, int]:
        drop = number % 10 == 0
        return ask(client, prompts[number % len(prompts)], 512 if drop else 12, drop)

    with ThreadPoolExecutor(CLIENTS) as pool:
        for done, _ in enumerate(pool.map(one, range(1000)), 1):
            if done % 100 == 0:
                print(f"{done}: {server.memory_info().rss / 2**30:.2f} GiB", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="The folder of public datasets.")
    parser.add_argument("test", choices=["speed", "endurance"])
    parser.add_argument("--target", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    args = parser.parse_args()
    prompts = [row["instruction"] for row in lines(args.data / "self_instruct_seed_tasks.jsonl")]
    command = [sys.executable, "-m", "tunesmith", "serve", args.target, "--port", "0"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            url = next(m[0] for line in server.stderr if (m := re.search(r"http\S+/v1", line)))
            client = openai.OpenAI(base_url=url, api_key="none", max_retries=0)
            test = {"speed": speed, "endurance": endurance}[args.test]
            test(client, prompts, psutil.Process(server.pid))
        finally:
            server.terminate()
            print(server.stderr.read(), end="")


if __name__ == "__main__":
    main()
