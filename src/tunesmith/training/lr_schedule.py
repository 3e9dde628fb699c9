"""The learning rate: a function of the step and the settings, and of nothing else."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import accumulate

from tunesmith.config import Phase, RunSettings

# How much of the way from a phase's start to its end is still to go.
_LEFT: dict[str, Callable[[float], float]] = {
    "constant": lambda done: 1.0,
    "linear": lambda done: 1.0 - done,
    "cosine": lambda done: (1.0 + math.cos(math.pi * done)) / 2,
}


@dataclass(frozen=True, slots=True)
class LRSchedule:
    """A learning rate schedule, as phases that follow one another."""

    phases: Sequence[Phase]
    steps: int

    @classmethod
    def of(cls, settings: RunSettings, steps: int) -> "LRSchedule":
        """Warm-up and decay as phases. No step has a rate of 0, which would waste its batch."""
        asked = settings.optimizer
        if asked.phases:
            return cls(asked.phases, steps)
        peak, is_wsd = asked.learning_rate, asked.schedule == "wsd"
        warmup = _count(asked.warmup, steps)
        rest = max(steps - warmup, 0)
        falling = min(rest, _count(asked.decay, steps)) if is_wsd else rest
        first = peak / max(warmup, 1)
        curve = "linear" if is_wsd else asked.schedule
        phases = [
            *_phase("linear", warmup, first, peak + first),
            *_phase("constant", rest - falling, peak, peak),
            *_phase(curve, falling, peak, asked.final_learning_rate),
        ]
        return cls(phases, steps)

    def lengthened(self, settings: RunSettings, steps: int) -> "LRSchedule":
        """This schedule, and then a new cycle of the settings' shape, up to `steps` in all."""
        done = sum(map(_length, self.phases))
        rate = self.rate(done + 1)
        phases = [*self.phases, *_phase("constant", self.steps - done, rate, rate)]
        return LRSchedule(phases + _cycle(settings, rate, steps - max(done, self.steps)), steps)

    def shortened(self, settings: RunSettings, passed: int, steps: int) -> "LRSchedule":
        """This schedule's first `passed` steps, and then a new cycle, up to `steps` in all.

        An earlier cycle that ends in time is kept whole. The new one peaks no higher than this
        schedule still would have.
        """
        ends = list(accumulate(map(_length, self.phases)))
        phases = list(zip([0, *ends], ends, self.phases, strict=False))
        floor = settings.optimizer.final_learning_rate
        cycle_ends = [end for _, end, phase in phases if phase.end <= floor and end <= steps]
        kept = max([passed, *cycle_ends])
        past = [
            phase if end <= kept else phase.model_copy(update={"cut_after": kept - begin})
            for begin, end, phase in phases
            if begin < kept
        ]
        rate = self.rate(kept + 1)
        peak = max([rate, *(phase.start for begin, _, phase in phases if begin > kept)])
        lower = settings.replace(learning_rate=peak)
        return LRSchedule(past + _cycle(lower, rate, steps - min(kept, ends[-1])), steps)

    def rate(self, step: int) -> float:
        """The rate of a step, counted from 1. After the last phase, the rate stays as it was."""
        done = step - 1
        for phase in self.phases:
            if done < _length(phase):
                return _rate_in(phase, done)
            done -= _length(phase)
        last = self.phases[-1]
        return _rate_in(last, last.cut_after) if last.cut_after else last.end


def _cycle(settings: RunSettings, rate: float, steps: int) -> list[Phase]:
    """A schedule of the settings' shape to follow `rate`. It warms up if `rate` is below peak."""
    if steps <= 0:
        return []
    is_below = rate < settings.optimizer.learning_rate
    warmup = min(_count(settings.optimizer.warmup, steps), steps // 2) if is_below else 0
    cycle = settings.replace(phases=None, warmup=warmup)
    return list(LRSchedule.of(cycle, steps).phases)


def _phase(curve: str, steps: int, start: float, end: float) -> list[Phase]:
    """One phase, or none if it would have no steps."""
    values = {"curve": curve, "steps": steps, "start": start, "end": end}
    return [Phase.parse(values)] if steps > 0 else []


def _length(phase: Phase) -> int:
    return phase.cut_after or phase.steps


def _rate_in(phase: Phase, done: int) -> float:
    return phase.end + (phase.start - phase.end) * _LEFT[phase.curve](done / phase.steps)


def _count(amount: float, steps: int) -> int:
    """A number of steps, from an option that below 1 is a share of the run."""
    return int(amount) if amount >= 1 else math.ceil(amount * steps - 1e-9)
