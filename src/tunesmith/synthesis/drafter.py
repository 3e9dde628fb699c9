"""Getting drafts from a writer, sampled or greedy, and recording those that are dropped."""

import logging
import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field

from tunesmith.inference.prompts import Reply
from tunesmith.synthesis.lessons import LessonRow
from tunesmith.synthesis.prompts import Prompt
from tunesmith.synthesis.writers import NoReply, Order, Writer, written

log = logging.getLogger(__name__)

_TEMPERATURE = 0.7


@dataclass(slots=True)
class Drafter:
    """Asks a writer for drafts. A new prompt is answered greedily, and a repeated one sampled."""

    writer: Writer
    seed: int
    dropped: list[LessonRow] = field(default_factory=list)
    _draws: Counter[str] = field(default_factory=Counter)

    @property
    def author(self) -> str:
        """What the rows' `written_by` says."""
        return f"model: {self.writer.name}"

    def sample(self, task: str, prompts: Iterable[tuple[Prompt, int]]) -> list[Reply]:
        """The next reply to each prompt, within its token limit."""
        orders = []
        for prompt, tokens in prompts:
            order = Order(prompt, tokens, _TEMPERATURE)
            self._draws[order.key] += 1
            draw = self._draws[order.key]
            orders.append(order.seeded(self.seed, draw) if draw > 1 else Order(prompt, tokens))
        return self._written(orders, task)

    def greedy(self, task: str, prompts: Iterable[tuple[Prompt, int]]) -> list[Reply]:
        """The likeliest reply to each prompt, within its token limit."""
        return self._written([Order(prompt, tokens) for prompt, tokens in prompts], task)

    def passes(self, text: str, fault: str | None, where: str) -> bool:
        """Whether a draft has no fault. One that has is recorded among the dropped."""
        if fault:
            row = {"written": text, "reason": fault, "source": where, "written_by": self.author}
            self.dropped.append(row)
        return not fault

    def _written(self, orders: list[Order], task: str) -> list[Reply]:
        replies = written(self.writer, orders, task)
        reasons = Counter(reply.reason for reply in replies if isinstance(reply, NoReply))
        for reason, number in reasons.most_common(3):
            log.warning(f"{task}: {number:,} of {len(replies):,} replies are left out: {reason}.")
        return replies


def room_for(text: str) -> int:
    """The token limit for a paraphrase of `text`, by bytes so that it suits any script."""
    return 16 + len(text.encode()) // 3


def items_of(reply: Reply) -> list[str]:
    """The short items of a list in a reply, without one that was cut off."""
    items = re.split(r"\s*(?:,(?: and)?|\n)[\s\d.*-]*", reply.strip().rstrip("."))
    return [item for item in items[: None if reply.stopped else -1] if 0 < len(item.split()) <= 4]
