"""Writing many replies at once. Each is the one that its request would get alone."""

from collections.abc import Callable, Iterator, Sequence

from tunesmith import progress
from tunesmith.data.tokenize.tokenizer import Tokenizer
from tunesmith.inference import generate, waves
from tunesmith.inference.engine import Engine
from tunesmith.inference.generate import OnText, Reply, ReplyStream, Request
from tunesmith.memory.workload import MOST_ROWS

__all__ = ["Request", "as_finished", "write_all"]


def write_all(
    engine: Engine,
    tokenizer: Tokenizer,
    requests: Sequence[Request],
    between: Callable[[], None] = lambda: None,
    name: str = "Writing answers",
) -> list[Reply]:
    """The reply to each request, in their order."""
    replies = dict(as_finished(engine, tokenizer, requests, between, name))
    return [replies[index] for index in range(len(requests))]


def as_finished(
    engine: Engine,
    tokenizer: Tokenizer,
    requests: Sequence[Request],
    between: Callable[[], None] = lambda: None,
    name: str | None = None,
    on_text: OnText | None = None,
) -> Iterator[tuple[int, Reply]]:
    """Each reply, after the number of its request. With a `name`, it shows its progress."""
    if not requests:
        return
    if name:
        with progress.task(name, len(requests), batch=MOST_ROWS["cpu"]) as task:
            for found in as_finished(engine, tokenizer, requests, between):
                task.advance()
                yield found
        return
    numbers = {ReplyStream(one, tokenizer, on_text): n for n, one in enumerate(requests)}
    engine.expect_images(max(request.image_tokens for request in requests))
    prompt = max(len(request.ids) for request in requests)
    new = max(request.options.max_new_tokens for request in requests)
    with engine.for_batches(prompt, new, len(requests)) as (path, packer, room):
        if forward := waves.in_waves(path, packer, prompt + new):
            most = MOST_ROWS[forward.compute.device.type]
            for rows in waves.divided(map(waves.Row, numbers), room, most, forward.state_tokens):
                wave = waves.Wave(forward, rows)
                done = wave.begin(forward, packer, between)
                while True:
                    yield from ((numbers[row.text], row.text.reply) for row in done)
                    if not wave.rows:
                        break
                    between()
                    done = waves.decode(forward, [wave])
                del wave  # or two caches would be held at once
            return
    with engine.for_generation(prompt, new) as model:
        for text, number in numbers.items():
            between()
            yield number, generate.write(model, engine.compute, text)
