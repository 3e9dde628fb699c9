"""The commands that a verdict suggests. Each can be pasted as it is."""

import itertools
import math
import os
from dataclasses import dataclass

from tunesmith import shell
from tunesmith.config import FROM_PYTHON, RunSettings
from tunesmith.errors import shell_word

_RATE_DIVISOR = 4
_ENOUGH_ROWS = 20  # held out


@dataclass(frozen=True, slots=True)
class NextSteps:
    """Commands for one finished run. `run` is its folder, as the user named it."""

    run: str
    config: str
    settings: RunSettings
    steps: int
    can_lengthen: bool  # whether it has a checkpoint to go on from
    usual_rate: float  # the default for this model and method
    examples: int = 1000  # in its data
    start: str | None = None  # the run that it trained further

    def use(self, is_a_chat_model: bool) -> str:
        """Try the result."""
        if is_a_chat_model:
            return f"tunesmith chat {shell_word(self.run)}"
        return f"tunesmith export {shell_word(self.run)} -o my-model"

    def compare(self) -> str:
        """Score the result and its base on all of the held-out rows, and show their replies."""
        return (
            f"tunesmith compare {' '.join(map(shell_word, filter(None, (self.run, self.start))))}"
        )

    def train_longer(self) -> str:
        """Train for longer, or if the rate was far too low for that to help, at the usual rate."""
        if self.settings.optimizer.learning_rate < self.usual_rate / _RATE_DIVISOR:
            return self.again(learning_rate=self.usual_rate)
        epochs = self.settings.optimizer.epochs
        name, value = ("epochs", math.ceil(2 * epochs)) if epochs else ("max_steps", 3 * self.steps)
        if not self.can_lengthen:
            return self.again(**{name: value})
        if self._reward:
            return f"tunesmith.resume({self.run!r}, {name}={value}{self._reward})"
        return f"tunesmith resume {shell_word(self.run)} {_flag(name)} {value}"

    def lower_rate(self) -> str:
        """Start again at a quarter of the rate, or at the usual one if that is lower."""
        rate = min(self.usual_rate, self.settings.optimizer.learning_rate / _RATE_DIVISOR)
        return self.again(learning_rate=float(f"{rate:.2g}"))

    def hold_out_more(self) -> str:
        """Start again with a larger share held out."""
        share = max(0.2, 2 * self.settings.evaluation.fraction, _ENOUGH_ROWS / self.examples)
        return self.again(eval_fraction=min(0.5, round(share, 2)))

    def preserve_more(self) -> str:
        """Start again with the model held to its ordinary chat, or held more strongly."""
        return self.again(preserve=max(1, 4 * self.settings.objective.preserve))

    def allow_longer_replies(self) -> str:
        """Start again with more room for each sampled reply."""
        return self.again(max_new_tokens=4 * (self.settings.objective.max_new_tokens or 0))

    def teach(self) -> str:
        """Have questions written in many wordings for each fact, and train on those."""
        settings = self.settings
        columns = {name: settings[name] for name in ("prompt_column", "answer_column")}
        if not settings.data.sources:
            return f"tunesmith.teach({settings.model.name!r}, DATA, output={self._new_folder!r})"
        flags = [word for k, v in columns.items() if v for word in (_flag(k), v)]
        words = [str(settings.model.name), *settings.data.sources, *flags]
        return f"tunesmith teach {shell.join(words)} -o {shell_word(self._new_folder)}"

    def again(self, **changes: float) -> str:
        """Repeat the run in a new folder, with some changes. Data from Python has no name."""
        if not self.settings.data.sources or self._reward:
            values = {"config": self.config, **changes, "output": self._new_folder}
            keywords = ", ".join(f"{name}={value!r}" for name, value in values.items())
            data = "" if self.settings.data.sources else "data=DATA, "
            return f"tunesmith.train({data}{keywords}{self._reward})"
        flags = " ".join(f"{_flag(name)} {value:g}" for name, value in changes.items())
        config, output = shell_word(self.config), shell_word(self._new_folder)
        return f"tunesmith train --config {config} {flags} -o {output}"

    @property
    def _reward(self) -> str:
        """The keyword that a run needs again if its reward was a callable."""
        return ", reward=REWARD" * any(
            r.startswith(FROM_PYTHON) for r in self.settings.objective.reward or ()
        )

    @property
    def _new_folder(self) -> str:
        run = self.run.rstrip("/\\")
        stem, _, number = run.rpartition("-")
        stem = stem if stem and number.isdecimal() and len(number) < 3 else run
        names = (f"{stem}-{n}" for n in itertools.count(2))
        return next(n for n in names if n != run and not os.path.exists(n))  # noqa: PTH110


def _flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"
