"""What each objective needs of the rest of the program: its rows, its defaults and its measure.

Other packages read these values, and never compare an objective's name. Any layer may import this
module, so it imports nothing of tunesmith's, and no torch.
"""

import re
from dataclasses import dataclass, replace
from enum import Enum

REPLY_TOKENS = 256  # the default limit on a sampled reply
_SAMPLING_COST = 2  # of a sampled token, in tokens of a forward pass


class RowKind(Enum):
    """How the data's rows are read. The value is what messages call one example."""

    ANSWERS = "example"  # chats and documents, whose text is learned
    PAIRS = "pair"  # a chosen and a rejected answer to one prompt
    LABELLED = "labelled answer"  # one answer, marked as good or bad
    PROMPTS = "prompt"  # no answer: the model samples its own


@dataclass(frozen=True, slots=True, kw_only=True)
class Traits:
    """One objective, as a plain value. Each field's default is SFT's."""

    name: str  # as `--objective` takes it, and as configs and token stores hold it
    title: str  # as messages and reports spell it
    rows: RowKind = RowKind.ANSWERS
    measure: str | None = None  # the held-out score that judges it, if the loss does not
    loss_title: str = "Held-out loss"
    is_custom: bool = False  # a user's subclass of the objective `name`, with a loss of its own

    # Its options.
    chosen_by: str | None = None  # an option that it needs, and that makes `auto` choose it
    options: tuple[str, ...] = ()  # those of the objectives' options that it reads
    unsuited: tuple[str, ...] = ()  # options that it refuses
    needs_beta: bool = False  # a beta of 0 leaves it no gradient

    # Its defaults.
    beta: float | None = None
    max_new_tokens: int | None = None
    batch_size: int | None = None  # None: by the size of the data
    rate_share: float = 1.0  # of SFT's learning rate
    enough_steps: int = 120  # the default number of epochs aims for this many
    preserve: float = 1.0

    # Its forward passes with no gradient, for the estimate of a run's time.
    reference_passes: int = 0  # by the starting model, over the data, before training
    passes_in_step: int = 0  # by the model in training, over each step's tokens

    @property
    def is_supervised(self) -> bool:
        """Whether it learns the data's own text, with no teacher: SFT, or a user's variant."""
        return self.learns_text and not self.has_teacher

    @property
    def is_default(self) -> bool:
        """Whether it is plain SFT, which needs no flag and no mention."""
        return self.is_supervised and not self.is_custom

    @property
    def learns_text(self) -> bool:
        """Whether its examples are text to learn, as opposed to judged answers or bare prompts."""
        return self.rows is RowKind.ANSWERS

    @property
    def ranks_answers(self) -> bool:
        """Whether its rows have chosen and rejected answers, in pairs or labelled one by one."""
        return self.rows in (RowKind.PAIRS, RowKind.LABELLED)

    @property
    def samples(self) -> bool:
        """Whether the model writes replies in each step, which a reward then scores."""
        return self.rows is RowKind.PROMPTS

    @property
    def has_teacher(self) -> bool:
        """Whether it learns from a teacher, so that a row may have a `teacher_context`."""
        return self.chosen_by == "teacher"

    @property
    def has_reference(self) -> bool:
        """Whether it ranks answers by their log-probabilities relative to the starting model's."""
        return self.reference_passes > 0


_SFT_ONLY = ("from_scratch", "stream")
# These losses compare two passes' log-probabilities, which dropout would make differ, and sum them
# over an answer, which must not include its prompt.
_NOT_FOR_SCORES = (*_SFT_ONLY, "dropout", "train_on_prompt")

SFT = Traits(name="sft", title="SFT")

DPO = Traits(
    name="dpo",
    title="DPO",
    rows=RowKind.PAIRS,
    measure="preference_accuracy",
    options=("beta",),
    unsuited=_NOT_FOR_SCORES,
    needs_beta=True,
    beta=0.1,
    rate_share=0.1,  # a loss on whole answers moves their probabilities much further in a step
    enough_steps=60,  # a ranking is learned sooner than a text
    preserve=3.0,  # at 1, DPO still raised the loss on ordinary chats by 7%
    reference_passes=1,
)

SIMPO = replace(
    DPO, name="simpo", title="SimPO", options=("beta", "simpo_gamma"), beta=2.0, reference_passes=0
)

KTO = replace(
    DPO,
    name="kto",
    title="KTO",
    rows=RowKind.LABELLED,
    reference_passes=2,  # its baseline needs each prompt with another row's answer too
    passes_in_step=1,
)

ORPO = Traits(
    name="orpo",
    title="ORPO",
    rows=RowKind.PAIRS,
    measure="preference_accuracy",
    options=("beta",),
    unsuited=_NOT_FOR_SCORES,
    beta=0.1,
    rate_share=0.5,
)

DISTILL = Traits(
    name="distill",
    title="distillation",
    loss_title="The KL divergence from the teacher on held-out rows",
    chosen_by="teacher",
    options=(
        "temperature",
        "max_new_tokens",
        "top_logits",
        "teacher_writes",
        "teacher_model",
        "teacher_extra_body",
    ),
    unsuited=_SFT_ONLY,
)

GRPO = Traits(
    name="grpo",
    title="GRPO",
    rows=RowKind.PROMPTS,
    measure="reward",
    chosen_by="reward",
    options=("beta", "generations", "temperature", "max_new_tokens"),
    unsuited=_NOT_FOR_SCORES,
    beta=0.0,
    max_new_tokens=REPLY_TOKENS,
    batch_size=8,
    rate_share=0.2,
    passes_in_step=_SAMPLING_COST,
)

# The first for each kind of row is the one that `auto` chooses.
ALL = (SFT, DPO, ORPO, SIMPO, KTO, DISTILL, GRPO)
_BY_NAME = {objective.name: objective for objective in ALL} | {"auto": SFT}


def named(name: str, custom: str | None = None) -> Traits:
    """The objective that a config or a token store names. `auto` reads rows as SFT does.

    `custom` is the config's `custom_objective`, whose class then gives the title.
    """
    if not custom:
        return _BY_NAME[name]
    found = re.search(r":(\w+)(\(.*\))?$", custom)  # FILE.py:CLASS, or python:CLASS(ARGUMENTS)
    return replace(_BY_NAME[name], title=found[1] if found else custom, is_custom=True)


def default_for(rows: RowKind) -> Traits:
    """The objective that `auto` chooses for that kind of row."""
    return next(objective for objective in ALL if objective.rows is rows)
