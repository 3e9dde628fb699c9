"""The keywords of the public functions, for editors and type checkers.

Each is described where `config` declares it, and in the options reference.
Generated from those declarations by `python -m scripts.generate`. Do not edit.
"""

import datetime
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, TypedDict

from tunesmith.config.commands import Quantization
from tunesmith.config.machine import Device
from tunesmith.config.objective import ObjectiveChoice

Auto = Literal["auto"]
PathLike = str | os.PathLike[str]
Paths = PathLike | Sequence[PathLike]


class DeviceKeywords(TypedDict, total=False):
    """The keywords of `load`."""

    device: Device | None
    precision: Literal["auto", "fp32", "bf16", "fp16", "int16"] | None
    memory: str | None


class FileKeywords(TypedDict, total=False):
    """The keywords of every function that opens data."""

    subset: str | int | None
    split: str | None
    encoding: str | None
    as_is: bool | None
    data_root: PathLike | Auto | None
    max_broken: float | None


class DataKeywords(FileKeywords, total=False):
    """The keywords of every function that tokenises data."""

    prompt_column: str | int | None
    answer_column: str | int | None
    text_column: str | int | None
    code: bool | Auto | None
    fill_in_middle: float | None
    keep_secrets: bool | None
    fix_text: bool | None
    max_length: int | Auto | None
    system: str | None
    chat_template: PathLike | Auto | None
    template_date: str | datetime.date | None
    train_on_prompt: bool | None
    keep_special_tokens: bool | None
    max_image_size: int | Auto | None
    fetch_images: bool | None
    objective: ObjectiveChoice | object | None


class TaskKeywords(TypedDict, total=False):
    """The keywords of every function that runs benchmarks."""

    tasks: str | Sequence[str] | None
    few_shot: int | Auto | None
    task_limit: int | Auto | None
    task_folder: PathLike | Auto | None
    run_code: bool | None


class RewardKeywords(TypedDict, total=False):
    """The keywords of every function that rewards replies."""

    reward: str | Callable[..., Any] | Sequence[str | Callable[..., Any]] | None
    max_new_tokens: int | Auto | None
    reward_timeout: float | None
    check_reward: bool | None


class MetricKeywords(TypedDict, total=False):
    """The keywords of every function that scores replies."""

    metric: str | Callable[..., float] | None
    samples: int | Auto | None


class PrepareKeywords(DataKeywords, total=False):
    """The keywords of `inspect` and `prepare`."""

    tokenizer: PathLike | Auto | None
    vocab_size: int | Auto | None


class TrainKeywords(
    PrepareKeywords, TaskKeywords, RewardKeywords, DeviceKeywords, MetricKeywords, total=False
):
    """The keywords of `train`."""

    revision: str | None
    initial_adapter: PathLike | Auto | None
    architecture: Mapping[str, Any] | Auto | None
    from_scratch: bool | None
    method: Literal["lora", "qlora", "full"] | None
    quantize: Literal["nf4", "int8"] | Auto | None
    add_tokens: Sequence[str] | Auto | None
    train_vision: bool | None
    weights: Sequence[float] | Auto | None
    shuffle: bool | None
    stream: bool | None
    rank: int | None
    alpha: float | None
    dropout: float | None
    target_modules: str | Sequence[str] | None
    dora: bool | None
    rslora: bool | None
    train_embeddings: bool | None
    teacher: PathLike | Auto | None
    teacher_model: str | None
    teacher_timeout: float | None
    teacher_concurrency: int | None
    teacher_extra_body: Mapping[str, Any] | str | None
    custom_objective: str | None
    custom_objective_hash: str | None
    preserve: float | Auto | None
    beta: float | Auto | None
    simpo_gamma: float | None
    generations: int | None
    temperature: float | None
    top_logits: int | None
    teacher_writes: bool | None
    epochs: float | Auto | None
    max_steps: int | Auto | None
    max_tokens: float | Auto | None
    batch_size: int | Auto | None
    per_device_batch_size: int | Auto | None
    optimizer: Literal["adamw", "adamw8bit"] | None
    learning_rate: float | Auto | None
    final_learning_rate: float | None
    schedule: Literal["constant", "linear", "cosine", "wsd"] | Auto | None
    warmup: float | None
    decay: float | None
    phases: Sequence[Mapping[str, Any]] | Auto | None
    weight_decay: float | Auto | None
    betas: Sequence[float] | Auto | None
    epsilon: float | None
    max_grad_norm: float | None
    questions: Paths | Auto | None
    eval_split: str | None
    eval_fraction: float | Auto | None
    stratify: bool | Auto | None
    eval_every: int | Auto | None
    eval_batches: int | Auto | None
    other_questions: Paths | Auto | None
    passages: Paths | Auto | None
    keep: Literal["best", "last"] | Auto | None
    patience: int | Auto | None
    seed: int | None
    checkpoint_every: int | Auto | None
    keep_checkpoints: int | None
    report_to: str | Sequence[str] | None
    project: str | None
    callbacks: str | Callable[..., Any] | Sequence[str | Callable[..., Any]] | None
    devices: int | Auto | None
    ray: str | None
    path: Literal["auto", "plain"] | None
    matmul: Literal["auto", "torch", "onednn", "native"] | None
    pack_tokens: int | Auto | None
    narrow_weights: bool | Auto | None
    recompute_layers: int | Auto | None
    tile_tokens: int | Auto | None
    offload_activations: bool | Auto | None
    offload_optimizer: bool | Auto | None
    stream_layers: int | Auto | None
    stream_from: Literal["files", "host"] | Auto | None
    shard: bool | Auto | None


class PlanKeywords(TrainKeywords, total=False):
    """The keywords of `plan`."""

    output: PathLike | Auto | None


class TeachKeywords(TrainKeywords, total=False):
    """The keywords of `teach`."""

    eval_data: Paths | Mapping[str, Paths] | Auto | None
    subject: str | None
    wordings: int | Auto | None
    unknown_reply: str | None
    write_only: bool | None


class ResumeKeywords(TypedDict, total=False):
    """The keywords of `resume`."""

    epochs: float | Auto | None
    max_steps: int | Auto | None
    device: Device | None
    devices: int | Auto | None
    ray: str | None
    memory: str | None
    reward_timeout: float | Auto | None
    max_broken: float | Auto | None
    keep_data: bool | None


class MeasureKeywords(DataKeywords, TaskKeywords, RewardKeywords, MetricKeywords, total=False):
    """The keywords of `Model.evaluate`."""

    questions: Paths | Auto | None


class EvaluateKeywords(MeasureKeywords, DeviceKeywords, total=False):
    """The keywords of `evaluate`."""


class CompareKeywords(DataKeywords, RewardKeywords, DeviceKeywords, MetricKeywords, total=False):
    """The keywords of `compare`."""

    trained_rows: bool | None


class ReplyKeywords(TypedDict, total=False):
    """The keywords of `Model.generate` and `Model.chat`."""

    system: str | None
    max_new_tokens: int | None
    temperature: float | None
    top_p: float | None
    top_k: int | None
    min_p: float | None
    repetition_penalty: float | None
    presence_penalty: float | None
    frequency_penalty: float | None
    seed: int | Auto | None
    chat_template_kwargs: Mapping[str, Any] | str | None
    raw: bool | None
    fetch_images: bool | None


class GenerateKeywords(ReplyKeywords, DeviceKeywords, total=False):
    """The keywords of `generate` and `chat`."""

    schema: PathLike | Mapping[str, Any] | type | Auto | None
    known_schema: bool | None


class RowKeywords(ReplyKeywords, FileKeywords, total=False):
    """The keywords of `Model.predict`."""

    schema: PathLike | Mapping[str, Any] | type | Auto | None
    known_schema: bool | None
    prompt_column: str | int | None
    known_labels: bool | None
    labels: Sequence[str] | Auto | None
    overwrite: bool | None


class PredictKeywords(RowKeywords, DeviceKeywords, total=False):
    """The keywords of `predict`."""

    devices: int | Auto | None
    ray: str | None


class ServeKeywords(DeviceKeywords, total=False):
    """The keywords of `serve`."""

    port: int | None
    host: str | None
    api_key: str | None
    base: bool | None
    max_length: int | Auto | None
    max_batch: int | None
    max_queue: int | None


class ExportKeywords(TypedDict, total=False):
    """The keywords of `export` and `Model.export`."""

    to: Literal["hf", "adapter", "gguf", "mlx", "mlx-adapter"] | Auto | None
    dtype: Literal["auto", "fp32", "bf16", "fp16", "f32", "f16"] | None
    quantize: Quantization | Auto | None
    check: bool | None
    overwrite: bool | None
    public: bool | None
    system: str | None
    allow_failed: bool | None
