"""The options of `train`, and the settings that define a run."""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any, Literal

from pydantic import Field, field_validator

from tunesmith.config.options import (
    Device,
    DeviceOptions,
    Precision,
    PrepareOptions,
    RecallOptions,
    TaskOptions,
    WriteOptions,
    as_list,
    as_text,
)
from tunesmith.config.parsing import Options

FORMAT = 1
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
        """For a pack that is only so full: the same memory keeps more of its layers."""
        kept = int((depth - self.recompute_layers) / min(1, fullness))
        return max(self.stream_layers, depth - kept)


MEMORY_OPTIONS = {field.name for field in fields(MemoryOptions)}


class Phase(Options):
    """A stretch of a learning rate that is spelled out."""

    curve: Curve = Field(description="How the rate goes from `start` to `end`.")
    steps: int = Field(ge=1, description="How long that takes.")
    start: float = Field(ge=0, description="The rate of its first step.")
    end: float = Field(ge=0, description="The rate that would follow its last.")


class TrainOptions(DeviceOptions, RecallOptions, TaskOptions, PrepareOptions):
    """The options of `train`."""

    method: Literal["lora", "full"] = Field("lora", description="Train an adapter, or all weights.")
    from_scratch: bool = Field(
        False, description="Take only MODEL's architecture and tokenizer. It implies full."
    )
    rank: int = Field(16, ge=1, le=4096, description="LoRA's rank.")
    alpha: float = Field(32, gt=0, description="LoRA's update is scaled by alpha / rank.")
    dropout: float = Field(0.0, ge=0, lt=1, description="Dropout on LoRA's input.")
    target_modules: list[str] | None = Field(
        None,
        min_length=1,
        description="The layers that LoRA adapts, as `q_proj,v_proj`. Default: all linear layers.",
    )

    quantize: Literal["nf4", "int8"] | None = Field(
        None,
        description="nf4 holds the frozen weights in 4 bits, for memory. int8 multiplies by them "
        "in 8 bits, for speed. Both change the result.",
    )
    optimizer: Literal["adamw", "adamw8bit"] = Field(
        "adamw", description="adamw8bit holds AdamW's state in 8 bits. This changes the result."
    )

    epochs: float | None = Field(
        None, gt=0, description="Passes over the data. Default: 1 to 5, more for less data."
    )
    max_steps: int | None = Field(
        None, ge=1, description="Take this many optimizer steps, whatever `epochs` says."
    )
    max_tokens: int | None = Field(
        None,
        ge=1,
        description="Train on this many tokens, whatever `epochs` says. Default from scratch: 20 "
        "for each parameter, in at most 4 epochs.",
    )
    batch_size: int | None = Field(
        None,
        ge=1,
        description="Examples in one optimizer step, over all devices; from scratch, blocks of "
        "`max_length` tokens. Default: by the amount of data.",
    )
    per_device_batch_size: int | None = Field(
        None, ge=1, description="The other way to say it: `batch_size` is this times `devices`."
    )
    learning_rate: float | None = Field(
        None, gt=0, description="The peak rate. Default: by method and the model's width."
    )
    final_learning_rate: float = Field(0.0, ge=0, description="What the rate falls towards.")
    schedule: Literal["constant", "linear", "cosine", "wsd"] | None = Field(
        None,
        description="How the rate falls after warm-up. wsd holds it, and then falls linearly. "
        "Default: cosine, or from scratch wsd.",
    )
    warmup: float = Field(
        0.05, ge=0, description="Steps of warm-up, or below 1 their share of the run."
    )
    decay: float = Field(
        0.3, gt=0, description="Steps of wsd's fall, or below 1 their share of the run."
    )
    weight_decay: float | None = Field(
        None, ge=0, description="AdamW's, on matrices only. Default: 0, or from scratch 0.1."
    )
    betas: list[float] | None = Field(
        None,
        min_length=2,
        max_length=2,
        description="AdamW's two. Default: 0.9 and 0.999, or from scratch 0.9 and 0.95.",
    )
    epsilon: float = Field(1e-8, gt=0, description="AdamW's.")
    max_grad_norm: float = Field(1.0, ge=0, description="Clip gradients to this; 0 does not clip.")
    seed: int = Field(
        0, ge=0, lt=2**63, description="Decides the split, the order and new weights."
    )
    shuffle: bool = Field(True, description="Take the examples in a new order each epoch.")
    stream: bool = Field(
        False, description="Read DATA while training, and keep little of it. It needs `max_steps`."
    )
    weights: list[float] | None = Field(
        None,
        description="One for each DATA, as `3 1`: its share of an epoch's examples. Smaller "
        "sources repeat to fill theirs. Default: each example once.",
    )

    eval_data: list[str] | None = Field(
        None, description="Data to measure held-out loss on. `NAME=DATA` also gives its own loss."
    )
    eval_split: str | None = Field(
        None, description="The split of `eval_data`, or without that of DATA, to measure it on."
    )
    eval_fraction: float | None = Field(
        None,
        ge=0,
        lt=1,
        description="The share of the data to hold out when there is no `eval_data`; 0 holds "
        "nothing out. Default: 5%, up to 200 examples.",
    )
    eval_every: int | None = Field(
        None,
        ge=0,
        description="Steps between evaluations; 0 evaluates only before and after. Default: up "
        "to 10 times in a run.",
    )
    eval_batches: int | None = Field(
        None, ge=1, description="Measure each held-out set on at most this many batches."
    )
    other_questions: list[str] | None = Field(
        None,
        description="As `questions`, but about other subjects: an answer that turns up has leaked.",
    )
    samples: int | None = Field(
        None,
        ge=0,
        le=100,
        description="Examples to answer before and after, for the report. Default: 4, or 0 if "
        "layers are streamed or sharded.",
    )
    checkpoint_every: int | None = Field(
        None,
        ge=0,
        description="Steps between checkpoints; 0 saves one only on Ctrl-C or SIGTERM. Default: "
        "every two minutes, or less often if saving is slow.",
    )
    keep_checkpoints: int = Field(2, ge=1, description="How many of the newest checkpoints stay.")
    revision: str | None = Field(None, description="The model's branch, tag or commit on the Hub.")

    devices: int | None = Field(
        None,
        ge=1,
        le=2**16,
        description="Workers, each with a GPU or a share of the cores. Default: 1, or torchrun's.",
    )
    ray: str | None = Field(
        None, description="Run the workers on Ray: its address, `auto`, or `local` to start one."
    )
    path: Literal["auto", "plain"] = Field(
        "auto",
        description="auto takes the tuned path wherever a probe proves it; plain runs stock "
        "transformers on one example at a time.",
    )
    matmul: Literal["auto", "torch", "onednn"] = Field(
        "auto", description="The matmul back end. auto takes the one that was timed fastest."
    )
    pack_tokens: int | None = Field(
        None, ge=1, description=f"Most tokens in one forward pass. {_PLANNED}"
    )
    narrow_weights: bool | None = Field(
        None, description=f"Keep frozen weights in their stored type until used. {_PLANNED}"
    )
    recompute_layers: int | None = Field(
        None, ge=0, description=f"Layers of a full pack to run again going backward. {_PLANNED}"
    )
    offload_activations: bool | None = Field(
        None, description=f"Move recomputed layers' inputs to the host, or to disk. {_PLANNED}"
    )
    offload_optimizer: bool | None = Field(
        None, description=f"Keep the optimizer's state on the host. {_PLANNED}"
    )
    stream_layers: int | None = Field(
        None, ge=0, description=f"Layers whose frozen weights are fetched for each use. {_PLANNED}"
    )
    stream_from: Literal["files", "host"] | None = Field(
        None, description=f"Where streamed weights wait. {_PLANNED}"
    )
    shard: bool | None = Field(
        None, description=f"Divide the weights among the workers, or give each all. {_PLANNED}"
    )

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

    _list_others = field_validator("other_questions", mode="before")(as_list)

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


class TeachOptions(TrainOptions, WriteOptions):
    """The options of `teach`."""


class Settings(TrainOptions):
    """All that defines a run: what a config file holds, and a run's `config.yaml`."""

    model: str | None = Field(None, description="A Hub id, `hf://id`, a folder or a size's name.")
    architecture: dict[str, Any] | None = Field(
        None, description="Values of a transformers config, to start from scratch with."
    )
    phases: list[Phase] | None = Field(
        None,
        min_length=1,
        description="In place of a schedule: a list of `curve`, `steps`, `start` and `end`.",
    )
    data: list[str] | None = Field(None, description="What to train on.")
    output: str | None = Field(None, description="The run folder.")

    _list_data = field_validator("data", mode="before")(as_list)
    _may_be_paths = field_validator("model", "output", mode="before")(as_text)

    def to_yaml(self) -> str:
        import yaml  # late, like every import that `--help` can do without

        first = {"format": FORMAT, "model": self.model, "revision": None, "data": self.data}
        values = first | self.model_dump(exclude={"output"})
        if self.method == "lora" and "method" not in self.model_fields_set:
            del values["method"]  # left open, for the architecture may yet imply another
        return yaml.safe_dump(values, sort_keys=False, allow_unicode=True)


class TeachSettings(Settings, WriteOptions):
    """What a config file of `teach` holds."""


class ResumeOptions(Options):
    """The options of `resume`. Each that says where it runs has the levers planned anew."""

    device: Device | None = Field(None, description="Go on elsewhere than where the run began.")
    devices: int | None = Field(None, ge=1, le=2**16, description="Go on with this many workers.")
    ray: str | None = Field(None, description="Go on on this Ray cluster, or with `none` on none.")
    memory: str | None = Field(None, description="Plan again, for this much memory.")
    keep_data: bool = Field(False, description="If the data has changed, go on with it as it was.")

    @property
    def changes(self) -> dict[str, Any]:
        return self.model_dump(exclude={"keep_data"}, exclude_none=True)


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
