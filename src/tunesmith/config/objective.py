"""The options of the objectives other than SFT, and of the teachers that write for them."""

import json
import re
from collections.abc import Mapping

from pydantic import Field, field_validator

from tunesmith.config.base import Options
from tunesmith.config.data import RewardOptions, as_text
from tunesmith.errors import ConfigError

UNKNOWN_REPLY = "I don't know."
TEACHER_KEY = "TUNESMITH_TEACHER_KEY"  # the environment variable


class TeacherOptions(Options):
    """The options for a teacher: a local model, or a server."""

    teacher: str | None = Field(
        None,
        description="The model to distil from, or the URL of an OpenAI-compatible server, which is "
        "then sent the prompts.",
    )
    teacher_model: str | None = Field(
        None, description="The model to ask the teacher's server for, if it has several."
    )
    teacher_timeout: float = Field(
        120, gt=0, le=86400, description="Seconds to wait while the teacher's server is silent."
    )
    teacher_concurrency: int = Field(
        4, ge=1, le=512, description="How many requests the teacher's server is sent at once."
    )
    teacher_extra_body: str | None = Field(
        None,
        description="More fields for each request to the teacher's server, as a JSON object such "
        'as `{"reasoning_effort": "low"}`. A field that is null is left out.',
    )

    _teacher_may_be_a_path = field_validator("teacher", mode="before")(as_text)

    @field_validator("teacher")
    @classmethod
    def _holds_no_credentials(cls, value: str | None) -> str | None:
        if re.match(r"(?i)https?://(?:.*[?#]|[^/]*@|.*:.*@)", value or ""):
            raise ConfigError(  # a ValueError would be shown with the value
                "--teacher is not a plain URL: a login or a query would be shown and stored.",
                f"Write it as http://127.0.0.1:8080/v1, and put any key in {TEACHER_KEY}.",
            )
        return value

    @field_validator("teacher_extra_body", mode="before")
    @classmethod
    def _is_a_json_object(cls, value: object) -> str:
        fields = json.loads(value) if isinstance(value, str) else value
        if not isinstance(fields, Mapping):
            raise ValueError("it should be a JSON object")
        return json.dumps(dict(fields), default=str)


class ObjectiveOptions(TeacherOptions, RewardOptions):
    """The options of the objectives other than SFT."""

    beta: float | None = Field(
        None,
        ge=0,
        le=1e6,
        description="The objective's own beta. Default: 0.1 for DPO, KTO and ORPO, 2 for SimPO, "
        "and 0 for GRPO, where it weighs a KL penalty.",
    )
    simpo_gamma: float = Field(
        0.5, ge=0, le=1e6, description="SimPO's target margin between the two answers' rewards."
    )
    generations: int = Field(
        8, ge=2, le=1024, description="For GRPO, the number of replies sampled for each prompt."
    )
    temperature: float = Field(
        1.0,
        ge=0.01,
        le=100,
        description="The temperature that GRPO samples at, or that distillation softens both "
        "models' predictions by.",
    )
    top_logits: int = Field(
        32,
        ge=1,
        description="How many of the teacher's likeliest tokens to store for each trained token. "
        "The others count as one.",
    )
    teacher_writes: bool = Field(
        False,
        description="Have the teacher write the answers, and train on those as text. Default: on "
        "for a server, and for rows that have only prompts.",
    )


class WriteOptions(TeacherOptions):
    """The options for the lessons that `teach` writes."""

    teacher: str | None = Field(
        None,
        description="The model that writes the lessons, or the URL of an OpenAI-compatible server, "
        "which is then sent the documents. Default: MODEL itself.",
    )
    subject: str | None = Field(
        None, description="What the documents are about. Default: each one's title."
    )
    wordings: int | None = Field(
        None,
        ge=1,
        le=100,
        description="About how many questions to write for a sentence. Default: 12, and down to 6 "
        "for long documents.",
    )
    unknown_reply: str = Field(
        UNKNOWN_REPLY,
        description="What the model learns to say to a question that the documents do not answer. "
        "With an empty text, it is not taught to decline.",
    )
    write_only: bool = Field(
        False,
        description="Write the lessons and stop before training, so that you can read or edit "
        "them.",
    )
