"""A finished run's record, which the verdict reads, and the commands that a verdict suggests."""

import itertools
import math
import os
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from tunesmith import shell
from tunesmith.config import FROM_PYTHON, RunSettings
from tunesmith.data.chat.chat_format import ChatFormat
from tunesmith.data.store import TokenStore
from tunesmith.errors import shell_word
from tunesmith.evaluation.metrics import Metric, Response
from tunesmith.evaluation.questions import without_reasoning
from tunesmith.evaluation.result import Answered, Evaluation
from tunesmith.runs import answers
from tunesmith.runs.answers import Answer, Kind
from tunesmith.runs.folder import RunFolder, run_around
from tunesmith.runs.metrics import rows_through
from tunesmith.runs.summary import Summary

_RATE_DIVISOR = 4
_ENOUGH_HELD_OUT = 20


@dataclass(frozen=True, slots=True)
class RunRecord:
    """What a run's folder says of how it trained, and the replies that it stored."""

    folder: RunFolder
    settings: RunSettings
    summary: Summary
    metric: Metric | None  # that scores its replies
    usual_rate: float  # the default learning rate for this model and method
    tokens: TokenStore  # its training data
    asked: dict[Kind, list[Answer]]
    losses: list[float]  # of each step, if they are comparable with the held-out loss
    leaked: float  # the share of the evaluation data that is in the training data too
    flat_groups: float | None  # the share of groups of rollouts whose rewards were all equal
    unstopped_rollouts: float | None  # the share of the last step's rollouts that were cut off

    @classmethod
    def read(
        cls,
        folder: RunFolder,
        summary: Summary,
        metric: Metric | None,
        usual_rate: float,
        chat: ChatFormat,
    ) -> "RunRecord":
        settings, tokens = folder.read_settings(), TokenStore(folder.train_tokens)
        leaked = 0.0
        if folder.eval_tokens.exists():
            held_out = TokenStore(folder.eval_tokens).column("content")
            leaked = float(np.isin(held_out, tokens.column("content")).mean())
        steps = list(rows_through(folder.path, summary.steps))
        flat = [share for step in steps if (share := step.get("flat_groups")) is not None]
        losses = [loss for step in steps if (loss := step.get("loss")) is not None]
        answered = [one for one in answers.read(folder.answers) if one.after is not None]
        return cls(
            folder,
            settings,
            summary,
            metric,
            usual_rate,
            tokens,
            answers.by_kind(without_reasoning(answered, chat)),
            # A policy gradient's loss stays near 0, and the user's own has an unknown scale.
            losses=[] if flat or settings.traits.is_custom else losses,
            leaked=leaked,
            flat_groups=float(np.mean(flat)) if flat else None,
            unstopped_rollouts=steps[-1].get("unstopped") if steps else None,
        )

    def evaluation(self, when: answers.When) -> Evaluation:
        """The model's result on the held-out rows and the questions, before or after training."""
        loss = self.summary.eval_loss_before if when == "before" else self.summary.eval_loss_after
        held_out = Evaluation(loss, responses=responses_of(self.asked["held_out"], when))
        recalled = [Answered.of(one, one.reply(when)) for one in self.asked["question"]]
        return held_out.scored_by(self.metric).with_answers(recalled)

    def on_training_rows(self) -> Evaluation:
        """The trained model's result on some of the rows that it was trained on."""
        responses = responses_of(self.asked["trained"], "after")
        return Evaluation(responses=responses).scored_by(self.metric)


def responses_of(asked: Sequence[Answer], when: answers.When) -> dict[str, Response]:
    """Stored replies in the form that a metric scores."""
    return {
        str(place): Response(one.prompt, one.expected[0], one.reply(when), one.stopped(when))
        for place, one in enumerate(asked)
    }


class NextSteps:
    """The commands that a verdict may suggest. Each can be pasted as it is."""

    def __init__(self, run: RunRecord) -> None:
        self._run, self._settings = run, run.settings
        self._name = shell_word(run.folder.name)
        rewards = run.settings.objective.reward or ()
        # What came from Python is in no config, so the command is Python too and passes it again.
        self._callables = ""
        if any(name.startswith(FROM_PYTHON) for name in rewards):
            self._callables += ", reward=REWARD"
        if run.settings.traits.is_custom:
            self._callables += ", objective=OBJECTIVE"

    def chat(self) -> str:
        return f"tunesmith chat {self._name}"

    def use(self) -> str:
        """Try the result, or export it if it was not trained to chat."""
        if self._run.tokens.has_chats:
            return self.chat()
        return f"tunesmith export {self._name} -o my-model"

    def compare(self) -> str:
        """Score the result beside its base, and beside the run that it continued, if any."""
        adapter = self._settings.model.initial_adapter
        if adapter and (start := run_around(adapter)):
            return f"tunesmith compare {self._name} {shell_word(start.name)}"
        return f"tunesmith compare {self._name}"

    def train_longer(self) -> str:
        """Train for longer, or if the rate was far too low for that to help, at the usual rate."""
        run, optimizer = self._run, self._settings.optimizer
        if optimizer.learning_rate < run.usual_rate / _RATE_DIVISOR:
            return self.again("learning_rate", run.usual_rate)
        name, value = "max_steps", 3 * run.summary.steps
        if optimizer.epochs:
            name, value = "epochs", math.ceil(2 * optimizer.epochs)
        if not run.folder.has_checkpoint:
            return self.again(name, value)
        if self._callables:
            return f"tunesmith.resume({run.folder.name!r}, {name}={value}{self._callables})"
        return f"tunesmith resume {self._name} {shell.as_flag(name)} {value}"

    def lower_rate(self) -> str:
        """Start again at a quarter of the rate, or at the usual one if that is lower."""
        rate = min(self._run.usual_rate, self._settings.optimizer.learning_rate / _RATE_DIVISOR)
        return self.again("learning_rate", float(f"{rate:.2g}"))

    def hold_out_more(self) -> str:
        enough = _ENOUGH_HELD_OUT / len(self._run.tokens)
        share = max(0.2, 2 * self._settings.evaluation.fraction, enough)
        return self.again("eval_fraction", min(0.5, round(share, 2)))

    def allow_longer_replies(self) -> str:
        return self.again("max_new_tokens", 4 * (self._settings.objective.max_new_tokens or 0))

    def teach(self) -> str:
        """Have questions written in many wordings for each fact, and train on those."""
        model, data, output = self._settings.model.name, self._settings.data, self._new_folder()
        if not data.sources:
            return f"tunesmith.teach({model!r}, DATA, output={output!r})"
        words = ["tunesmith", "teach", str(model), *data.sources]
        for name in ("prompt_column", "answer_column"):
            words += [shell.as_flag(name), data[name]] if data[name] else []
        return shell.join([*words, "-o", output])

    def again(self, name: str, value: float) -> str:
        """Repeat the run in a new folder, with one option changed."""
        folder, output = self._run.folder, self._new_folder()
        config = f"{folder.name.rstrip('/')}/{folder.config.name}"
        config = str(folder.config) if folder.is_remote else config
        if self._settings.data.sources and not self._callables:
            words = ["train", "--config", config, shell.as_flag(name), f"{value:g}", "-o", output]
            return f"tunesmith {shell.join(words)}"
        data = "" if self._settings.data.sources else "data=DATA, "
        keywords = f"{data}config={config!r}, {name}={value!r}, output={output!r}"
        return f"tunesmith.train({keywords}{self._callables})"

    def _new_folder(self) -> str:
        """The first free one of `RUN-2`, `RUN-3` and so on."""
        run = self._run.folder.name.rstrip("/\\")
        stem, _, number = run.rpartition("-")
        stem = stem if stem and number.isdecimal() and len(number) < 3 else run
        names = (f"{stem}-{n}" for n in itertools.count(2))
        return next(n for n in names if n != run and not os.path.exists(n))  # noqa: PTH110
