"""The `optimizer` group: how long a run is, its batches, its learning rate, and AdamW."""

from typing import Literal

from pydantic import Field, field_validator

from tunesmith.config.base import Group, Options

Curve = Literal["constant", "linear", "cosine"]
Schedule = Literal["constant", "linear", "cosine", "wsd"]


class Phase(Options):
    """One phase of a learning rate schedule."""

    curve: Curve
    """The shape of the learning rate from `start` to `end`."""

    steps: int = Field(ge=1)
    """The length of the phase, in optimizer steps."""

    start: float = Field(ge=0)
    """The learning rate of the phase's first step."""

    end: float = Field(ge=0)
    """The learning rate that would follow the phase's last step."""

    cut_after: int | None = Field(None, ge=1)
    """End the phase after this many of its steps, as in a shortened run."""


class _Length(Options):
    title = "Length of the run and batch size"

    epochs: float | None = Field(None, gt=0)
    """The number of passes over the data, which may be a fraction. Default: 1 to 40, more for less
    data and for labels."""

    max_steps: int | None = Field(None, ge=1)
    """Train for this many optimizer steps. It overrides `epochs` and `max_tokens`."""

    max_tokens: int | None = Field(None, ge=1)
    """Train on this many tokens. It overrides `epochs`. Default from scratch: 20 for each
    parameter, in at most 4 epochs."""

    batch_size: int | None = Field(None, ge=1)
    """The global batch size: examples in one optimizer step over all devices. A pair is one
    example, and so is a prompt with its sampled replies, or from scratch a block of `max_length`
    tokens. Gradient accumulation is automatic. Default: by the amount of data."""

    per_device_batch_size: int | None = Field(None, ge=1)
    """The examples in one optimizer step on each device, so that `batch_size` is this times
    `devices`."""

    @field_validator("max_tokens", mode="before")
    @classmethod
    def _may_have_an_exponent(cls, value: object) -> object:
        return float(value) if isinstance(value, str) else value  # YAML reads 1e6 as text


class OptimizerGroup(Group, _Length):
    """The optimizer steps of a run."""

    title = "Optimizer and learning rate"

    name: Literal["adamw", "adamw8bit"] = Field("adamw", alias="optimizer")
    """The optimizer. `adamw8bit` holds AdamW's state in 8 bits, which changes the result."""

    learning_rate: float | None = Field(None, gt=0)
    """The peak learning rate. Default: 2e-4 for LoRA and 2e-5 for full fine-tuning at hidden size
    4096, higher for narrower models, and lower for preferences and rewards."""

    final_learning_rate: float = Field(0.0, ge=0)
    """The learning rate that the schedule decays towards."""

    schedule: Schedule | None = None
    """The learning rate schedule after warm-up. `wsd` (warmup-stable-decay) holds the peak and then
    decays linearly. Default: cosine, or from scratch wsd."""

    warmup: float = Field(0.05, ge=0)
    """The number of warm-up steps, or if below 1, their fraction of the run."""

    decay: float = Field(0.3, gt=0)
    """The number of decay steps of the `wsd` schedule, or if below 1, their fraction of the run."""

    phases: list[Phase] | None = Field(None, min_length=1)
    """A learning rate schedule spelled out, as a list of phases that each have `curve`, `steps`,
    `start` and `end`."""

    weight_decay: float | None = Field(None, ge=0)
    """AdamW's weight decay, which applies to matrices only. Default: 0, or from scratch 0.1."""

    betas: list[float] | None = Field(None, min_length=2, max_length=2)
    """AdamW's beta1 and beta2. Default: 0.9 and 0.999, or from scratch 0.9 and 0.95."""

    epsilon: float = Field(1e-8, gt=0)
    """AdamW's epsilon."""

    max_grad_norm: float = Field(1.0, ge=0)
    """Clip the gradient's global norm to this; 0 turns clipping off."""

    @field_validator("betas")
    @classmethod
    def _are_below_one(cls, value: list[float]) -> list[float]:
        if not all(0 <= beta < 1 for beta in value):
            raise ValueError("each should be from 0 to below 1")
        return value

    @field_validator("warmup", "decay")
    @classmethod
    def _are_whole_steps(cls, value: float) -> float:
        if value >= 1 and value != int(value):
            raise ValueError("it should be a whole number of steps, or a share below 1")
        return value
