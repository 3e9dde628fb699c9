"""The `objective` group: the loss, and the rewards and teachers that some losses need."""

import re
from typing import Annotated, Literal

from pydantic import Field, field_validator

from tunesmith.config.base import Group, JsonObject, Names, Options, PathText
from tunesmith.config.evaluation import metric_name, names_a_file
from tunesmith.errors import ConfigError

Objective = Literal["sft", "dpo", "orpo", "simpo", "kto", "distill", "grpo"]
FROM_PYTHON = "python:"  # and a name: stands in a config for an object that came from Python
TEACHER_KEY = "TUNESMITH_TEACHER_KEY"  # the environment variable

ObjectiveChoice = Annotated[
    Literal["auto", Objective],
    Field(
        description="The loss, which also says how rows are read. `auto` takes dpo for pairs, kto "
        "for answers labelled true or false, grpo with a `reward`, distill with a `teacher`, and "
        "otherwise sft. `train` also takes your own, as `FILE.py:CLASS`."
    ),
]


class RewardOptions(Options):
    """The options for scoring replies by rewards."""

    title = "Objective and rewards"

    reward: Names = Field(None, min_length=1)
    """For GRPO, what scores a reply: a built-in metric, as `final_number`, or `FILE.py:FUNCTION`
    with TRL's signature. Several are added up."""

    max_new_tokens: int | None = Field(None, ge=1)
    """The maximum number of tokens in a reply that is rewarded or evaluated, or that a teacher
    writes. Default: 256 for a reward, 512 for a teacher, and for a metric what the answers need."""

    reward_timeout: float = Field(300, gt=0, le=86400)
    """Seconds to wait for a reward function to score one batch of replies."""

    check_reward: bool = True
    """Stop before a run if its reward functions pay more for an empty reply than for the data's
    right answers."""

    @field_validator("reward")
    @classmethod
    def _are_rewards(cls, value: list[str]) -> list[str]:
        names = [one if one.startswith(FROM_PYTHON) else metric_name(one) for one in value]
        if unsuited := {"loss", "macro_f1"}.intersection(names):
            raise ValueError(f"{unsuited.pop()} is no score of a single reply")
        return names


class TeacherOptions(Options):
    """The options for a teacher: a local model, or a server."""

    title = "Teacher"

    teacher: PathText = None
    """The model to distil from, or the URL of an OpenAI-compatible server, which is then sent the
    prompts."""

    teacher_model: str | None = None
    """The model to ask the teacher's server for, if it has several."""

    teacher_timeout: float = Field(120, gt=0, le=86400)
    """Seconds to wait while the teacher's server is silent."""

    teacher_concurrency: int = Field(4, ge=1, le=512)
    """How many requests the teacher's server is sent at once."""

    teacher_extra_body: JsonObject | None = None
    """More fields for each request to the teacher's server, as a JSON object such as
    `{"reasoning_effort": "low"}`. A field that is null is left out."""

    @field_validator("teacher")
    @classmethod
    def _holds_no_credentials(cls, value: str | None) -> str | None:
        if re.match(r"(?i)https?://(?:.*[?#]|[^/]*@|.*:.*@)", value or ""):
            raise ConfigError(  # a ValueError would be shown with the value
                "--teacher is not a plain URL: a login or a query would be shown and stored.",
                f"Write it as http://127.0.0.1:8080/v1, and put any key in {TEACHER_KEY}.",
            )
        return value


class ObjectiveGroup(Group, TeacherOptions, RewardOptions):
    """What a run minimises."""

    title = "Objective and rewards"

    name: ObjectiveChoice = Field("auto", alias="objective")

    custom_objective: str | None = None
    """Your own objective, which extends the built-in one that `objective` then names. It is set by
    naming `FILE.py:CLASS` as the `objective`."""

    custom_objective_hash: str | None = None
    """A hash of that objective's code, which each run records. `resume` refuses code that has
    changed since."""

    preserve: float | None = Field(None, ge=0)
    """How strongly to hold the model to how it chatted before: the weight of a KL divergence on
    built-in ordinary chats. 0 is off. Default: 1 for a chat model, or 3 with DPO, SimPO and KTO,
    but 0 for a narrow task such as labels or JSON."""

    beta: float | None = Field(None, ge=0, le=1e6)
    """The objective's own beta. Default: 0.1 for DPO, KTO and ORPO, 2 for SimPO, and 0 for GRPO,
    where it weighs a KL penalty."""

    simpo_gamma: float = Field(0.5, ge=0, le=1e6)
    """SimPO's target margin between the two answers' rewards."""

    generations: int = Field(8, ge=2, le=1024)
    """For GRPO, the number of replies sampled for each prompt."""

    temperature: float = Field(1.0, ge=0.01, le=100)
    """The temperature that GRPO samples at, or that distillation softens both models' predictions
    by."""

    top_logits: int = Field(32, ge=1)
    """For distillation, how many of the teacher's likeliest tokens to store for each trained token.
    The others count as one."""

    teacher_writes: bool = False
    """Have the teacher write the answers, and train on those as text. Default: on for a server, and
    for rows that have only prompts."""

    @field_validator("custom_objective")
    @classmethod
    def _names_a_class(cls, value: str) -> str:
        if not (value.startswith(FROM_PYTHON) or names_a_file(value)):
            raise ValueError("it should be of the form FILE.py:CLASS")
        return value


def is_a_url(teacher: str) -> bool:
    """Whether a teacher is a server, and not a local model."""
    return teacher.lower().startswith(("http://", "https://"))
