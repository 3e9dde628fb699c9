"""The learning rate: a function of the step and the settings, and of nothing else."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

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
        if settings.phases:
            return cls(settings.phases, steps)
        peak, final = settings.learning_rate, settings.final_learning_rate
        warmup = _count(settings.warmup, steps)
        is_wsd, rest = settings.schedule == "wsd", max(steps - warmup, 0)
        falling = min(rest, _count(settings.decay, steps)) if is_wsd else rest
        stretches = [
            ("linear", warmup, peak / max(warmup, 1), peak + peak / max(warmup, 1)),
            ("constant", rest - falling, peak, peak),
            ("linear" if is_wsd else settings.schedule, falling, peak, final),
        ]
        names = ("curve", "steps", "start", "end")
        values = (dict(zip(names, one, strict=True)) for one in stretches if one[1])
        return cls([Phase.parse(one) for one in values], steps)

    def lengthened(self, settings: RunSettings, steps: int) -> "LRSchedule":
        """This schedule, and then a new cycle of the settings' shape, up to `steps` in all."""
        done = sum(phase.steps for phase in self.phases)
        phases, rate = list(self.phases), self.phases[-1].end
        if done < self.steps:
            phases.append(Phase(curve="constant", steps=self.steps - done, start=rate, end=rate))
        if (left := steps - max(done, self.steps)) > 0:
            has_fallen = rate < settings.learning_rate
            warmup = min(_count(settings.warmup, left), left // 2) if has_fallen else 0
            cycle = settings.model_copy(update={"phases": None, "warmup": warmup})
            phases += LRSchedule.of(cycle, left).phases
        return LRSchedule(phases, steps)

    def rate(self, step: int) -> float:
        """The rate of a step, counted from 1. After the last phase, it stays where that left it."""
        done = step - 1
        for phase in self.phases:
            if done < phase.steps:
                return phase.end + (phase.start - phase.end) * _LEFT[phase.curve](
                    done / phase.steps
                )
            done -= phase.steps
        return self.phases[-1].end


def _count(amount: float, steps: int) -> int:
    return int(amount) if amount >= 1 else math.ceil(amount * steps - 1e-9)
