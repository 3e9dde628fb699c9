"""The options of `train`, and the settings that define a run."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any, Literal

from pydantic import Field, ValidationInfo, field_validator

from tunesmith.config.base import Options
from tunesmith.config.data import (
    Device,
    DeviceOptions,
    MetricOptions,
    Objective,
    Precision,
    PrepareOptions,
    RecallOptions,
    TaskOptions,
    as_list,
    as_text,
)
from tunesmith.config.objective import ObjectiveOptions, WriteOptions

FORMAT = 1
_SMALLEST, _LARGEST = 1e-37, 1e37  # just inside what fp32 can hold
_PLANNED = "Default: by the memory plan."

Curve = Literal["constant", "linear", "cosine"]


@dataclass(frozen=True, slots=True)
class MemoryOptions:
    """The options that trade time for memory, and change the result only by rounding."""

    pack_tokens: int = 1
    narrow_weights: bool = False
    recompute_layers: int = 0
    offload_activations: bool = False
    offload_optimizer: bool = False
    stream_layers: int = 0
    stream_from: str = "files"
    shard: bool = False

    def recomputed(self, depth: int, fullness: float) -> int:
        """How many of `depth` layers to checkpoint for a pack that is `fullness` (0 to 1) full."""
        kept = int((depth - self.recompute_layers) / min(1, fullness))
        return max(self.stream_layers, depth - kept)


MEMORY_OPTIONS = {field.name for field in fields(MemoryOptions)}
Levers, LEVERS = MemoryOptions, MEMORY_OPTIONS  # their names in the first release


class Phase(Options):
    """One phase of a learning rate schedule."""

    curve: Curve = Field(description="The shape of the learning rate from `start` to `end`.")
    steps: int = Field(ge=1, description="The length of the phase, in optimizer steps.")
    start: float = Field(ge=0, description="The learning rate of the phase's first step.")
    end: float = Field(
        ge=0, description="The learning rate that would follow the phase's last step."
    )
    cut_after: int | None = Field(
        None, ge=1, description="End the phase after this many of its steps, as in a shortened run."
    )


class _TuningOptions(DeviceOptions, MetricOptions, RecallOptions, TaskOptions, PrepareOptions):
    """The options that `train` and `teach` share."""

    method: Literal["lora", "full"] = Field(
        "lora",
        description="Which weights train: a LoRA adapter, or all of them (full fine-tuning). "
        "`qlora` is accepted too, for LoRA with `--quantize nf4`.",
    )
    from_scratch: bool = Field(
        False,
        description="Pre-train from random weights, taking only MODEL's architecture and "
        "tokenizer. It implies `--method full`.",
    )
    rank: int = Field(16, ge=1, le=4096, description="The LoRA rank, r.")
    alpha: float = Field(
        32, gt=0, description="The LoRA alpha: the update is scaled by alpha / rank."
    )
    dropout: float = Field(0.0, ge=0, lt=1, description="The dropout probability on LoRA's input.")
    target_modules: list[str] | None = Field(
        None,
        min_length=1,
        description="The layers that LoRA adapts, as `q_proj,v_proj`, or `experts` for a mixture's "
        "experts. Default: all linear layers and experts, but no router.",
    )
    dora: bool = Field(False, description="Use DoRA: LoRA with a trained length for each row.")
    rslora: bool = Field(
        False, description="Use rank-stabilised LoRA: scale the update by alpha / sqrt(rank)."
    )
    add_tokens: list[str] | None = Field(
        None,
        min_length=1,
        description="Tokens to add to the tokenizer. Their embeddings train, with LoRA too.",
    )
    train_embeddings: bool = Field(
        False, description="With LoRA, train the whole of the embeddings and the LM head too."
    )
    train_vision: bool = Field(
        False,
        description="Also train the vision tower and its projector, by LoRA or in full as `method` "
        "says. Without it they are frozen, and run only once for each image.",
    )
    preserve: float | None = Field(
        None,
        ge=0,
        description="How strongly to hold the model to how it chatted before: the weight of a KL "
        "divergence on built-in ordinary chats. 0 is off. Default: 1 for a chat model, or 3 with "
        "DPO, SimPO and KTO, but 0 for a narrow task such as labels or JSON.",
    )

    quantize: Literal["nf4", "int8"] | None = Field(
        None,
        description="Quantise the frozen weights, which changes the result. `nf4` holds them in 4 "
        "bits to save memory (QLoRA), and `int8` multiplies in 8 bits for speed.",
    )
    optimizer: Literal["adamw", "adamw8bit"] = Field(
        "adamw",
        description="The optimizer. `adamw8bit` holds AdamW's state in 8 bits, which changes the "
        "result.",
    )

    epochs: float | None = Field(
        None,
        gt=0,
        description="The number of passes over the data, which may be a fraction. Default: 1 to "
        "40, more for less data and for labels.",
    )
    max_steps: int | None = Field(
        None,
        ge=1,
        description="Train for this many optimizer steps. It overrides `epochs` and `max_tokens`.",
    )
    max_tokens: int | None = Field(
        None,
        ge=1,
        description="Train on this many tokens. It overrides `epochs`. Default from scratch: 20 "
        "for each parameter, in at most 4 epochs.",
    )
    batch_size: int | None = Field(
        None,
        ge=1,
        description="The global batch size: examples in one optimizer step over all devices. A "
        "pair is one example, and so is a prompt with its sampled replies, or from scratch a block "
        "of `max_length` tokens. Gradient accumulation is automatic. Default: by the amount of "
        "data.",
    )
    per_device_batch_size: int | None = Field(
        None,
        ge=1,
        description="The examples in one optimizer step on each device, so that `batch_size` is "
        "this times `devices`.",
    )
    learning_rate: float | None = Field(
        None,
        gt=0,
        description="The peak learning rate. Default: 2e-4 for LoRA and 2e-5 for full fine-tuning "
        "at hidden size 4096, higher for narrower models, and lower for preferences and rewards.",
    )
    final_learning_rate: float = Field(
        0.0, ge=0, description="The learning rate that the schedule decays towards."
    )
    schedule: Literal["constant", "linear", "cosine", "wsd"] | None = Field(
        None,
        description="The learning rate schedule after warm-up. `wsd` (warmup-stable-decay) holds "
        "the peak and then decays linearly. Default: cosine, or from scratch wsd.",
    )
    warmup: float = Field(
        0.05,
        ge=0,
        description="The number of warm-up steps, or if below 1, their fraction of the run.",
    )
    decay: float = Field(
        0.3,
        gt=0,
        description="The number of decay steps of the `wsd` schedule, or if below 1, their "
        "fraction of the run.",
    )
    weight_decay: float | None = Field(
        None,
        ge=0,
        description="AdamW's weight decay, which applies to matrices only. Default: 0, or from "
        "scratch 0.1.",
    )
    betas: list[float] | None = Field(
        None,
        min_length=2,
        max_length=2,
        description="AdamW's beta1 and beta2. Default: 0.9 and 0.999, or from scratch 0.9 and "
        "0.95.",
    )
    epsilon: float = Field(1e-8, gt=0, description="AdamW's epsilon.")
    max_grad_norm: float = Field(
        1.0, ge=0, description="Clip the gradient's global norm to this; 0 turns clipping off."
    )
    seed: int = Field(
        0,
        ge=0,
        lt=2**63,
        description="The random seed for the held-out split, the order of the examples and new "
        "weights.",
    )
    shuffle: bool = Field(True, description="Shuffle the examples anew in each epoch.")
    stream: bool = Field(
        False,
        description="Stream DATA while training, rather than tokenising all of it first. It needs "
        "`max_steps`.",
    )
    weights: list[float] | None = Field(
        None,
        description="Mixing weights, one for each DATA, as `3 1`: each source's share of an "
        "epoch's examples. Smaller sources repeat to fill theirs. Default: each example once.",
    )

    eval_data: list[str] | None = Field(
        None,
        description="Validation data, to measure held-out loss on. `NAME=DATA` also reports that "
        "set's own loss.",
    )
    eval_split: str | None = Field(
        None,
        description="The dataset split to measure held-out loss on: of `eval_data` if that is "
        "given, or else of DATA.",
    )
    eval_fraction: float | None = Field(
        None,
        ge=0,
        lt=1,
        description="The fraction of the data to hold out for validation when there is no "
        "`eval_data`; 0 holds nothing out. Default: 5 to 10%, up to 200 examples, and for "
        "labels up to five of each class. Of chats it is at least 8, or else none.",
    )
    stratify: bool | None = Field(
        None,
        description="Hold out rows of every class, where each distinct answer is a class. Default: "
        "on if the answers are labels.",
    )
    eval_every: int | None = Field(
        None,
        ge=0,
        description="Evaluate every this many steps; 0 evaluates only before and after training. "
        "Default: up to 10 times in a run.",
    )
    eval_batches: int | None = Field(
        None, ge=1, description="Evaluate on at most this many batches of each held-out set."
    )
    other_questions: list[str] | None = Field(
        None,
        description="Files of questions and answers about other subjects. An answer that turns up "
        "in a reply is counted as a leak.",
    )
    passages: list[str] | None = Field(
        None,
        description="Files with rows of `text`. Before training, each of `questions` is also asked "
        "with the passage that suits it best, which shows what retrieval would score.",
    )
    keep: Literal["best", "last"] | None = Field(
        None,
        description="Which weights become the result. `best` takes an earlier step's if the "
        "held-out rows show that the last is worse. Default: best, or from scratch last.",
    )
    patience: int | None = Field(
        None,
        ge=1,
        description="Early stopping: end the run after this many evaluations with no gain.",
    )
    checkpoint_every: int | None = Field(
        None,
        ge=0,
        description="Save a checkpoint every this many steps; 0 saves one only when the run is "
        "stopped. Default: every two minutes, or less often if saving is slow.",
    )
    keep_checkpoints: int = Field(
        2, ge=1, description="How many of the newest checkpoints to keep."
    )
    report_to: list[str] | None = Field(
        None,
        description="The trackers that get the config, the metrics and the verdict: `wandb`, "
        "`mlflow` or `trackio`. TensorBoard's files are always written.",
    )
    project: str | None = Field(
        None,
        min_length=1,
        description="The trackers' project, or MLflow's experiment. Default: $WANDB_PROJECT or "
        "$MLFLOW_EXPERIMENT_NAME, or else `tunesmith`.",
    )
    callbacks: list[str] | None = Field(
        None,
        description="Functions, as `FILE.py:FUNCTION`, that get each step's record with its "
        "evaluation. One that returns True ends the run there, with a result.",
    )
    revision: str | None = Field(
        None, description="The base model's branch, tag or commit on the Hub."
    )

    devices: int | None = Field(
        None,
        ge=1,
        le=2**16,
        description="The number of data-parallel workers (DDP or FSDP), each with a GPU or a share "
        "of the cores. Default: 1, or torchrun's world size.",
    )
    ray: str | None = Field(
        None,
        description="Run the workers on a Ray cluster: its address, `auto`, or `local` to start "
        "one.",
    )
    path: Literal["auto", "plain"] = Field(
        "auto",
        description="The forward pass. `auto` uses sample packing and fused kernels once they have "
        "been checked against transformers; `plain` runs stock transformers on one example at a "
        "time.",
    )
    matmul: Literal["auto", "torch", "onednn", "native"] = Field(
        "auto",
        description="The matmul backend. `native` is tunesmith's own, for CPUs. `auto` takes the "
        "one that was timed fastest.",
    )
    pack_tokens: int | None = Field(
        None,
        ge=1,
        description=f"Sample packing: the maximum number of tokens in one micro-batch. {_PLANNED}",
    )
    narrow_weights: bool | None = Field(
        None,
        description="Keep frozen weights in their stored 16-bit dtype, and upcast them at each "
        f"use. {_PLANNED}",
    )
    recompute_layers: int | None = Field(
        None,
        ge=0,
        description="Gradient checkpointing: how many layers recompute their activations in the "
        "backward pass. Default: as few as fit.",
    )
    offload_activations: bool | None = Field(
        None,
        description="Activation offloading: move the inputs of checkpointed layers to host memory "
        f"or disk. {_PLANNED}",
    )
    offload_optimizer: bool | None = Field(
        None,
        description=f"Optimizer offloading: keep the optimizer's state in host memory. {_PLANNED}",
    )
    stream_layers: int | None = Field(
        None,
        ge=0,
        description="Weight offloading: how many layers fetch their frozen weights for each use. "
        "They also use gradient checkpointing. "
        f"{_PLANNED}",
    )
    stream_from: Literal["files", "host"] | None = Field(
        None,
        description="Where streamed layers' weights are kept: in the model's files, or in host "
        f"memory. {_PLANNED}",
    )
    shard: bool | None = Field(
        None,
        description="Shard the weights, gradients and optimizer state over the workers (FSDP), "
        f"rather than replicating them (DDP). {_PLANNED}",
    )

    @field_validator("*")
    @classmethod
    def _fits_fp32(cls, value: object, info: ValidationInfo) -> object:
        largest = math.inf if info.field_name == "max_grad_norm" else _LARGEST  # as good as off
        for one in value if isinstance(value, list) else [value]:
            if isinstance(one, int | float) and one and not _SMALLEST <= abs(one) <= largest:
                raise ValueError(
                    f"it is too {'large' if abs(one) > 1 else 'small'} to compute with"
                )
        return value

    @field_validator("add_tokens", mode="before")
    @classmethod
    def _are_tokens(cls, value: object) -> object:
        tokens = as_list(value)
        if isinstance(tokens, list) and any(isinstance(t, str) and not t.strip() for t in tokens):
            raise ValueError("a token cannot be blank")
        return tokens

    @field_validator("target_modules", mode="before")
    @classmethod
    def _split_names(cls, value: object) -> object:
        names = as_list(value)
        if not isinstance(names, list) or not all(isinstance(name, str) for name in names):
            return value
        parts = [part for name in names for part in name.replace(",", " ").split()]
        return None if parts == ["all-linear"] else parts

    @field_validator("eval_data", mode="before")
    @classmethod
    def _list_files(cls, value: object) -> object:
        if isinstance(value, Mapping):
            lists = {name: as_list(data) for name, data in value.items()}
            if all(isinstance(files, list) for files in lists.values()):
                return [f"{name}={file}" for name, files in lists.items() for file in files]  # type: ignore[attr-defined]
        return as_list(value)

    _list_callbacks = field_validator("callbacks", mode="before")(as_list)

    @field_validator("report_to", mode="before")
    @classmethod
    def _split_trackers(cls, value: object) -> object:
        if not isinstance(names := as_list(value), list):
            return value
        parts = [part for name in names for part in str(name).lower().replace(",", " ").split()]
        named = [part for part in dict.fromkeys(parts) if part not in ("none", "no", "tensorboard")]
        if not {*named} <= {"wandb", "mlflow", "trackio"}:
            raise ValueError("the trackers are wandb, mlflow and trackio")
        return named or None

    @field_validator("callbacks")
    @classmethod
    def _are_functions(cls, value: list[str]) -> list[str]:
        if not all(name.rpartition(":")[0].endswith(".py") for name in value):
            raise ValueError("each should be of the form FILE.py:FUNCTION")
        return value

    _list_others = field_validator("other_questions", "passages", mode="before")(as_list)

    @field_validator("weights")
    @classmethod
    def _are_shares(cls, value: list[float]) -> list[float]:
        if not all(weight > 0 for weight in value):
            raise ValueError("each should be above 0")
        return value

    @field_validator("max_tokens", mode="before")
    @classmethod
    def _may_have_an_exponent(cls, value: object) -> object:
        return float(value) if isinstance(value, str) else value  # YAML reads 1e6 as text

    @field_validator("betas")
    @classmethod
    def _are_below_one(cls, value: list[float]) -> list[float]:
        if not all(0 <= beta < 1 for beta in value):
            raise ValueError("each should be from 0 to below 1")
        return value

    @field_validator("warmup", "decay")
    @classmethod
    def _whole_steps(cls, value: float) -> float:
        if value >= 1 and value != int(value):
            raise ValueError("it should be a whole number of steps, or a share below 1")
        return value


class TrainOptions(_TuningOptions, ObjectiveOptions):
    """The options of `train`."""


class TeachOptions(_TuningOptions, WriteOptions):
    """The options of `teach`."""


class Settings(TrainOptions):
    """All that defines a run: what a config file holds, and a run's `config.yaml`."""

    model: str | None = Field(
        None,
        description="The base model: a Hub id, `hf://id`, a folder, or a size such as `llama-10m`.",
    )
    architecture: dict[str, Any] | None = Field(
        None,
        description="The values of a transformers config, for a model to pre-train from scratch.",
    )
    phases: list[Phase] | None = Field(
        None,
        min_length=1,
        description="A learning rate schedule spelled out, as a list of phases that each have "
        "`curve`, `steps`, `start` and `end`.",
    )
    initial_adapter: str | None = Field(
        None,
        description="The adapter to train further. Naming it as `model` sets this, and makes its "
        "base the `model`.",
    )
    data: list[str] | None = Field(
        None, description="The training data: files, folders, patterns, URLs or Hub datasets."
    )
    output: str | None = Field(None, description="The run folder.")

    _list_data = field_validator("data", mode="before")(as_list)
    _names_may_be_paths = field_validator("model", "output", "initial_adapter", mode="before")(
        as_text
    )

    def to_yaml(self) -> str:
        """These settings as the text of a config file."""
        import yaml  # late, like every import that `--help` can do without

        first = {"format": FORMAT, "model": self.model, "revision": None, "data": self.data}
        values = first | self.model_dump(exclude={"output"})
        if self.method == "lora" and "method" not in self.model_fields_set:
            del values["method"]  # left open, for the architecture may yet imply another
        return yaml.safe_dump(values, sort_keys=False, allow_unicode=True)


class TeachSettings(Settings, WriteOptions):
    """What a config file of `teach` holds."""


class ResumeOptions(Options):
    """The options of `resume`. Changing where it runs plans the memory options again."""

    epochs: float | None = Field(
        None,
        gt=0,
        le=1e9,
        description="Change the run's length to this many epochs in all. It may be any point that "
        "the run has not passed.",
    )
    max_steps: int | None = Field(
        None,
        ge=1,
        le=2**40,
        description="Change the run's length to this many steps in all. It may be any step that "
        "the run has not passed.",
    )
    device: Device | None = Field(
        None, description="Resume on this kind of device. Default: the run's own."
    )
    devices: int | None = Field(
        None,
        ge=1,
        le=2**16,
        description="Resume with this many workers. Default: as many as before.",
    )
    ray: str | None = Field(
        None,
        description="Resume on the Ray cluster at this address, or with `none` on this machine.",
    )
    memory: str | None = Field(
        None, description="Plan the memory options again, for this budget, as `3GiB`."
    )
    reward_timeout: float | None = Field(
        None,
        gt=0,
        le=86400,
        description="Wait this many seconds for a reward function from now on.",
    )
    max_broken: float | None = Field(
        None,
        ge=0,
        le=1,
        description="For a stream: the fraction of rows that may be broken, too long or cut.",
    )
    keep_data: bool = Field(
        False, description="If the data has changed, resume with the tokens that the run stored."
    )

    @property
    def changes(self) -> dict[str, Any]:
        """The options that were given and that say where the run goes on."""
        return self.model_dump(exclude={"keep_data", "epochs", "max_steps"}, exclude_none=True)


class RunSettings(Settings):
    """Settings with each `auto` resolved. They are frozen in the run, so that resume repeats."""

    max_length: int
    precision: Precision
    batch_size: int
    devices: int = 1
    learning_rate: float
    schedule: Literal["constant", "linear", "cosine", "wsd"]
    weight_decay: float
    betas: list[float]
    eval_fraction: float
    eval_every: int
    # A run from before these existed goes on as it began.
    objective: Objective = "sft"
    metric: str = "loss"
    stratify: bool = False
    preserve: float = 0.0
    keep: Literal["best", "last"] = "last"
