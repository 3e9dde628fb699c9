"""Rollouts: replies to prompts, written in batches and then rewarded."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from tunesmith.backends.world import SINGLE, World
from tunesmith.config import ReplyOptions
from tunesmith.data.chat.chat_format import ChatFormat
from tunesmith.data.store import TokenStore
from tunesmith.errors import RewardError
from tunesmith.evaluation.rewards import Attempt, Rewarded, Rewards
from tunesmith.inference import batched
from tunesmith.inference.engine import Engine
from tunesmith.inference.generate import Reply
from tunesmith.ops.sequence import TokenSequence


class Rollout(NamedTuple):
    reply: Reply
    reward: float  # NaN if every reward function gave None


class Rollouts(NamedTuple):
    """Each prompt's group of rollouts, and the means of what the reward functions have logged."""

    groups: list[list[Rollout]]
    figures: dict[str, float]


@dataclass(frozen=True, slots=True)
class Sampler:
    """Writes and rewards replies. Each worker takes some prompts, and hands its replies round."""

    engine: Engine
    chat: ChatFormat
    rewards: Rewards
    max_new_tokens: int
    max_length: int  # of a prompt and its reply
    world: World = SINGLE
    is_sharded: bool = False  # then every worker must take every pass
    between: Callable[[], None] = lambda: None

    def roll_out(
        self,
        store: TokenStore,
        prompts: Sequence[TokenSequence],
        temperature: float = 0.0,
        seeds: Sequence[Sequence[int]] | None = None,
        progress: tuple[int, int] = (0, 0),
    ) -> Rollouts:
        """One reply for each of a prompt's `seeds`, or without them the greedy one.

        `progress` is the steps that are done and that there are, for reward functions to read.
        """
        world, seeds = self.world, seeds or [[0]] * len(prompts)
        asked = [(n, seed) for n in range(len(prompts)) for seed in seeds[n]]
        own = [(n, seed) for n, seed in asked if n % world.size == world.rank]
        written = asked if self.is_sharded else own
        requests = [self._request(prompts[n], temperature, seed) for n, seed in written]
        replies = batched.write_all(self.engine, self.chat.tokenizer, requests, self.between)
        by_draw = dict(zip(written, replies, strict=True))
        attempts = [
            Attempt(store.origin(number), store.extras(number), by_draw[n, seed])
            for n, seed in own
            for number in [prompts[n].example]
        ]
        rewarded = self._reward(attempts, progress)
        rows = [
            [n, one.reply.text, one.reply.stopped, one.reply.ids, reward]
            for (n, _), one, reward in zip(own, attempts, rewarded.totals, strict=True)
        ]
        groups: list[list[Rollout]] = [[] for _ in prompts]
        logged: dict[str, list[float]] = {}
        for theirs, figures in world.gather([rows, rewarded.figures]):
            for n, text, stopped, ids, reward in theirs:
                groups[n].append(Rollout(Reply(text, stopped, ids), reward))
            for name, values in figures.items():
                logged.setdefault(name, []).extend(values)
        return Rollouts(groups, {name: float(np.mean(v)) for name, v in logged.items() if v})

    def _reward(self, attempts: Sequence[Attempt], progress: tuple[int, int]) -> Rewarded:
        """If a reward fails on one worker, all raise its error, and can then save together."""
        try:
            rewarded = self.rewards.score(attempts, *progress)
        except RewardError as error:
            self.world.gather(error.args)
            raise
        if failure := next(filter(None, self.world.gather(None)), None):
            raise RewardError(*failure)
        return rewarded

    def _request(self, prompt: TokenSequence, temperature: float, seed: int) -> batched.Request:
        room = min(self.max_new_tokens, self.max_length - len(prompt))
        options = ReplyOptions.model_construct(
            max_new_tokens=room, temperature=temperature, seed=seed
        )
        return batched.Request(prompt.ids.tolist(), self.chat.stop_ids, options)
