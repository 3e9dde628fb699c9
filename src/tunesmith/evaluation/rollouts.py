"""Rollouts: replies to prompts, written in batches and then rewarded."""

from collections import defaultdict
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
from tunesmith.inference.prompts import Reply
from tunesmith.inference.request import Request
from tunesmith.ops.sequence import TokenSequence


class Rollout(NamedTuple):
    """One sampled reply and its reward."""

    reply: Reply
    reward: float  # NaN if every reward function gave None


class Rollouts(NamedTuple):
    """Each prompt's group of rollouts, and the means of what the reward functions have logged."""

    groups: list[list[Rollout]]
    figures: dict[str, float]


@dataclass(frozen=True, slots=True)
class Sampler:
    """Writes and rewards replies. Each worker takes some prompts, and all get every reply."""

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

        `progress` is the number of steps done and their total, for reward functions to read.
        """
        world, seeds = self.world, seeds or [[0]] * len(prompts)
        draws = [(place, seed) for place in range(len(prompts)) for seed in seeds[place]]
        own = [(place, seed) for place, seed in draws if place % world.size == world.rank]
        written = draws if self.is_sharded else own
        requests = [
            self._request(store, prompts[place], temperature, seed) for place, seed in written
        ]
        replies = batched.write_all(self.engine, self.chat.tokenizer, requests, self.between)
        reply_to = dict(zip(written, replies, strict=True))

        attempts = []
        for place, seed in own:
            row = prompts[place].example
            attempts.append(Attempt(store.origin(row), store.extras(row), reply_to[place, seed]))
        rewarded = self._reward(attempts, progress)
        as_json = [
            [place, reply.text, reply.stopped, reply.ids, reward]
            for (place, _), (*_, reply), reward in zip(own, attempts, rewarded.totals, strict=True)
        ]

        groups: list[list[Rollout]] = [[] for _ in prompts]
        logged: dict[str, list[float]] = defaultdict(list)
        for share, figures in world.gather([as_json, rewarded.figures]):
            for place, text, stopped, ids, reward in share:
                parsed = self.chat.parser.parse(text, prompts[place].ids.tolist())
                groups[place].append(Rollout(Reply(text, stopped, ids, parsed=parsed), reward))
            for name, values in figures.items():
                logged[name] += values
        means = {name: float(np.mean(values)) for name, values in logged.items() if values}
        return Rollouts(groups, means)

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

    def _request(
        self, store: TokenStore, prompt: TokenSequence, temperature: float, seed: int
    ) -> Request:
        room = min(self.max_new_tokens, self.max_length - len(prompt))
        options = ReplyOptions.model_construct(
            max_new_tokens=room, temperature=temperature, seed=seed
        )
        ids, tools = prompt.ids.tolist(), store.extras(prompt.example).get("tools")
        return Request(ids, self.chat.stop_ids, options, parser=self.chat.parser, tools=tools)
