"""Writing the replies to a list of requests."""

from collections.abc import Callable, Iterator, Sequence

from tunesmith import progress
from tunesmith.backends import HOST
from tunesmith.data.tokenize.tokenizer import Tokenizer
from tunesmith.inference.engine import Engine
from tunesmith.inference.prompts import Reply
from tunesmith.inference.request import Request
from tunesmith.inference.ticket import OnToken, Ticket


def write_all(
    engine: Engine,
    tokenizer: Tokenizer,
    requests: Sequence[Request],
    between: Callable[[], None] = lambda: None,
) -> list[Reply]:
    """The reply to each request, in order. `between` is called between steps, and may raise."""
    replies = dict(as_finished(engine, tokenizer, requests, between, "Writing answers"))
    return [replies[index] for index in range(len(requests))]


def as_finished(
    engine: Engine,
    tokenizer: Tokenizer,
    requests: Sequence[Request],
    between: Callable[[], None] = lambda: None,
    name: str | None = None,
    on_token: OnToken | None = None,
) -> Iterator[tuple[int, Reply]]:
    """Yield each request's number and reply. With a `name`, show the progress under it."""
    if not requests:
        return
    if name:
        with progress.task(name, len(requests), batch=HOST.most_rows) as task:
            for found in as_finished(engine, tokenizer, requests, between):
                task.advance()
                yield found
        return
    numbers = {Ticket(one, tokenizer, on_token): n for n, one in enumerate(requests)}
    engine.expect_images(max(request.image_tokens for request in requests))
    longest = max(len(request.ids) + request.options.max_new_tokens for request in requests)
    prompt = max(len(request.ids) for request in requests)
    with engine.for_generation(prompt, longest - prompt, len(requests)) as generator:
        # In sorted order, each prompt follows the one that it shares the longest prefix with.
        for ticket in sorted(numbers, key=lambda ticket: ticket.request.ids):
            generator.add(ticket)
        while generator:
            between()
            ended = {token.ticket: None for token in generator.step() if token.ticket.has_ended}
            yield from ((numbers.pop(ticket), ticket.reply) for ticket in ended)
