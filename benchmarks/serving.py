"""`serve` beside Ollama, with and without a schema, over ten turns, and with dropped streams.

python benchmarks/serving.py DATA WORK speed|schema|turns|endurance [--model MODEL] [--rounds 3]

The model has a small random LoRA adapter, which Ollama gets merged, in f16. Replies are greedy and
streamed, and their limits are uneven. Each measurement has a fresh server and a warm-up request.
"""

import argparse
import http.client
import json
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import jsonschema
import psutil
from command_cases import PORT, SMOL_135M, Inputs, Load, free_port, ollama
from tasks import lines

CLIENTS = 16
LIMITS = (32, 96, 64, 128, 48)  # of the replies, in turn
SCHEMA = {
    "type": "object",
    "properties": {
        "topic": {"type": "string", "maxLength": 60},
        "steps": {"type": "array", "items": {"type": "string", "maxLength": 80}, "maxItems": 3},
        "difficulty": {"enum": ["easy", "hard"]},
        "minutes": {"type": "integer", "minimum": 0, "maximum": 999},
    },
    "required": ["topic", "steps", "difficulty", "minutes"],
    "additionalProperties": False,
}


@dataclass(frozen=True)
class Answer:
    text: str
    usage: dict
    has_stopped: bool


@dataclass(frozen=True)
class Server:
    port: int
    model: str
    process: psutil.Process

    def ask(self, turns: list[dict], limit: int, drop: bool = False, **more: object) -> Answer:
        """A reply that is dropped is closed after its first piece.

        OpenAI's client would take a good part of a core from the servers, so this one is bare.
        """
        body = {"model": self.model, "messages": turns, "max_tokens": limit, "temperature": 0}
        body |= {"stream": True, "stream_options": {"include_usage": True}, **more}
        text, has_stopped = "", False
        with closing(http.client.HTTPConnection("127.0.0.1", self.port)) as connection:
            connection.request("POST", "/v1/chat/completions", json.dumps(body))
            for line in filter(bytes.strip, connection.getresponse()):
                chunk = json.loads(line.removeprefix(b"data: "))
                if chunk.get("usage"):
                    return Answer(text, chunk["usage"], has_stopped)
                text += chunk["choices"][0]["delta"].get("content") or ""
                has_stopped |= chunk["choices"][0].get("finish_reason") == "stop"
                if drop and text:
                    return Answer(text, {}, False)
        raise RuntimeError("A stream ended without its usage.")

    def under_load(self, prompts: list[str], clients: int, limits=LIMITS, **more: object) -> tuple:
        """Tokens a second, and the answers. Clients begin 50 ms apart, and each asks on at once."""

        def one(number: int) -> Answer:
            time.sleep(0.05 * number if number < clients else 0)
            return self.ask(user(prompts[number]), limits[number % len(limits)], **more)

        began = time.perf_counter()
        with ThreadPoolExecutor(clients) as pool:
            answers = list(pool.map(one, range(len(prompts))))
        tokens = sum(answer.usage["completion_tokens"] for answer in answers)
        return tokens / (time.perf_counter() - began), answers


def user(text: str) -> list[dict]:
    return [{"role": "user", "content": text}]


@contextmanager
def started(side: str, inputs: Inputs, model: str, clients: int) -> Iterator[Server]:
    command = [sys.executable, "-m", "tunesmith", "serve", inputs.adapter(model), "--no-base"]
    command += ["--port", PORT]
    if side == "Ollama":
        command = ollama(inputs, model, Load([["", ""]], 0, clients)).command
    port, quiet = free_port(), {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    with subprocess.Popen([str(x).replace(PORT, str(port)) for x in command], **quiet) as process:
        try:
            server = None
            while not server and process.poll() is None:
                time.sleep(0.1)
                with suppress(ConnectionError):
                    (connection := http.client.HTTPConnection("127.0.0.1", port)).request(
                        "GET", "/v1/models"
                    )
                    name = json.load(connection.getresponse())["data"][0]["id"]
                    server = Server(port, name, psutil.Process(process.pid))
            server.ask(user("Hello"), 8)
            yield server
        finally:
            process.terminate()


def with_range(values: list[float]) -> str:
    return f"{statistics.median(values):.2f} ({min(values):.2f} to {max(values):.2f})"


def speed(inputs: Inputs, prompts: list[str], args: argparse.Namespace) -> None:
    alone = []
    for clients, count in ((1, args.requests // 8), (CLIENTS, args.requests)):
        rates = {"tunesmith": [], "Ollama": []}
        for _ in range(args.rounds):
            for side, own in rates.items():
                with started(side, inputs, args.model, clients) as server:
                    rate, answers = server.under_load(prompts[:count], clients)
                own.append(rate)
                if side == "tunesmith":
                    ours = [answer.text for answer in answers]
        alone = alone or ours
        ratios = [a / b for a, b in zip(*rates.values(), strict=True)]
        figures = "; ".join(f"{side} {with_range(own)}" for side, own in rates.items())
        print(f"{clients} at once, tokens/s: {figures}; times: {with_range(ratios)}", flush=True)
    print(f"{sum(map(str.__eq__, alone, ours))} of {len(alone)} replies are the same in company.")


def schema(inputs: Inputs, prompts: list[str], args: argparse.Namespace) -> None:
    """The free replies are made as long as those with the schema were, so the loads are alike."""
    form = {"type": "json_schema", "json_schema": {"name": "plan", "schema": SCHEMA}}
    prompts = [f"{prompt}\nAnswer in JSON." for prompt in prompts]
    for clients, count in ((1, args.requests // 8), (CLIENTS, args.requests)):
        ratios = []
        for _ in range(args.rounds):
            with started("tunesmith", inputs, args.model, clients) as server:
                # The first schema of any kind also has the vocabulary indexed, once.
                server.ask(user("Hello"), 8, response_format={"type": "json_object"})
                rate, answers = server.under_load(
                    prompts[:count], clients, [256], response_format=form
                )
            lengths = [answer.usage["completion_tokens"] for answer in answers]
            with started("tunesmith", inputs, args.model, clients) as server:
                never_ending = {"logit_bias": {"2": -100}}  # SmolLM2's end of a turn
                ratios.append(
                    rate / server.under_load(prompts[:count], clients, lengths, **never_ending)[0]
                )
        for answer in (ended := [answer for answer in answers if answer.has_stopped]):
            jsonschema.validate(json.loads(answer.text), SCHEMA)
        print(
            f"{clients} at once: {with_range(ratios)} times the speed without a schema. "
            f"{len(ended)} of {count} replies ended, and all of those are valid.",
            flush=True,
        )


def turns(inputs: Inputs, prompts: list[str], args: argparse.Namespace) -> None:
    with started("tunesmith", inputs, args.model, 1) as server:
        chat, before = [], 0
        for number, prompt in enumerate(prompts[:10], 1):
            answer = server.ask(chat := chat + user(prompt), 64)
            chat.append({"role": "assistant", "content": answer.text})
            length = answer.usage["prompt_tokens"]
            computed = length - answer.usage["prompt_tokens_details"]["cached_tokens"]
            print(f"Turn {number}: {length} tokens, {length - before} new, {computed} computed")
            before = answer.usage["total_tokens"]


def endurance(inputs: Inputs, prompts: list[str], args: argparse.Namespace) -> None:
    """No two requests are alike, and every tenth is dropped. Any error ends the run."""

    def one(number: int) -> Answer:
        drop, prompt = number % 10 == 0, f"{number}. {prompts[number % len(prompts)]}"
        return server.ask(user(prompt), 512 if drop else LIMITS[number % len(LIMITS)], drop)

    with (
        started("tunesmith", inputs, args.model, CLIENTS) as server,
        ThreadPoolExecutor(CLIENTS) as pool,
    ):
        for done, _ in enumerate(pool.map(one, range(1000)), 1):
            if done % 100 == 0:
                print(f"{done}: {server.process.memory_info().rss / 2**30:.3f} GiB", flush=True)


def main() -> None:
    tests = {test.__name__: test for test in (speed, schema, turns, endurance)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="The folder of public datasets.")
    parser.add_argument("work", type=Path, help="A folder for the adapter and Ollama's files.")
    parser.add_argument("test", choices=tests)
    parser.add_argument("--model", default=SMOL_135M)
    parser.add_argument("--requests", type=int, default=64, help="One client makes an eighth.")
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    tasks = lines(args.data / "self_instruct_seed_tasks.jsonl")
    prompts = [f"{row['instruction']}\n{row['instances'][0]['input']}".strip() for row in tasks]
    inputs = Inputs(args.data, args.work.resolve(), "bf16", os.cpu_count())
    tests[args.test](inputs, [prompt[:1500] for prompt in prompts], args)


if __name__ == "__main__":
    main()
