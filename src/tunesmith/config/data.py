"""Every option, once. The flag, the YAML key and the keyword all come from the fields here."""

import codecs
import datetime
import os
from typing import Literal

from pydantic import ByteSize, Field, TypeAdapter, ValidationError, field_validator

from tunesmith.config.base import Options

Precision = Literal["fp32", "bf16", "fp16", "int16"]
Quantization = Literal[
    "q8_0",
    "q6_k",
    "q5_k_m",
    "q5_k_s",
    "q4_k_m",
    "q4_k_s",
    "q4_0",
    "q3_k_l",
    "q3_k_m",
    "q3_k_s",
    "q2_k",
]
Objective = Literal["sft", "dpo", "orpo", "simpo", "kto", "distill", "grpo"]
PAIRWISE = ("dpo", "orpo", "simpo")
FROM_PYTHON = "python:"  # and a name: stands in a config for a reward that was a callable
Device = Literal["auto", "cpu", "cuda", "mps", "xla"]
# The metrics on which a model that has trained for long enough gets its own rows exactly right.
LEARNABLE_METRICS = (
    "exact_match",
    "macro_f1",
    "json_valid",
    "field_f1",
    "tool_name",
    "tool_call",
    "fact_recall",
)
METRICS = (*LEARNABLE_METRICS, "final_number", "edit_similarity", "loss")


def as_text(value: object) -> object:
    """A path as its string. Any other value is left for pydantic to judge."""
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def as_list(value: object) -> object:
    """One name or path, or several, as a list of strings."""
    items = [value] if isinstance(value, str | os.PathLike) else value
    return [as_text(item) for item in items] if isinstance(items, list | tuple) else value


class DataOptions(Options):
    """The options for reading data and tokenising it."""

    objective: Literal["auto", "sft", "dpo", "orpo", "simpo", "kto", "distill", "grpo"] = Field(
        "auto",
        description="The loss, which also says how rows are read. `auto` takes dpo for pairs, kto "
        "for answers labelled true or false, grpo with a `reward`, distill with a `teacher`, and "
        "otherwise sft.",
    )
    max_length: int | None = Field(
        None,
        ge=4,
        description="The maximum sequence length, in tokens. Longer chats are truncated and longer "
        "documents are split. Default: 2048, or more if the chats need it, within the model's "
        "context length.",
    )
    train_on_prompt: bool = Field(
        False,
        description="Compute the loss on prompts too. Without it, they are masked and only answers "
        "are trained.",
    )
    keep_special_tokens: bool = Field(
        False,
        description="Tokenise special tokens that are spelled out in `text` rows as special "
        "tokens, and not as plain text.",
    )
    prompt_column: str | None = Field(
        None,
        description="The column that holds the prompt, or several, as `title,body`. Default: found "
        "by its name.",
    )
    answer_column: str | None = Field(
        None, description="The column that holds the answer. Default: found by its name."
    )
    text_column: str | None = Field(
        None, description="The column that holds plain text, all of which is trained."
    )
    system: str | None = Field(None, description="A system prompt for each chat that has none.")
    subset: str | None = Field(
        None, description="The subset (config) of a Hub dataset, or the sheet of a workbook."
    )
    split: str | None = Field(None, description="The split of a dataset to read. Default: train.")
    chat_template: str | None = Field(
        None,
        description="The chat template: a Jinja file, or `builtin`, which supports tools, system "
        "turns and reasoning, or `plain`, `chatml`, `thinking` or `own`. Default: the model's own.",
    )
    template_date: str | None = Field(
        None,
        description="The date for a chat template that writes one, as 2026-01-31. Default: the day "
        "on which this data was first read.",
    )
    code: bool | None = Field(
        None,
        description="Read DATA as source code, with paths as headings. "
        "Default: on if a file is code, or a folder is mostly code or has a project's manifest.",
    )
    fill_in_middle: float = Field(
        0.5,
        ge=0,
        le=1,
        description="The fraction of code that is rearranged for fill-in-the-middle (FIM), if the "
        "tokenizer has FIM tokens.",
    )
    encoding: str | None = Field(
        None,
        description="The character encoding of text files, as `cp1251` or `shift_jis`. Default: "
        "UTF-8, or what the file's byte-order mark says.",
    )
    keep_secrets: bool = Field(
        False, description="Train the keys and passwords that are found, and do not remove them."
    )
    data_root: str | None = Field(
        None,
        description="A folder whose files the data may name, by an image's path or by a link. "
        "Default: only the data's own folder.",
    )
    as_is: bool = Field(
        False,
        description="Read a file as it is where tunesmith doubts it: a workbook's hidden rows and "
        "columns, a quoted cell that looks like rows, a PDF without its scanned pages.",
    )
    fix_text: bool = Field(False, description="Repair mojibake, such as `cafÃ©`.")
    max_image_size: int | None = Field(
        None,
        ge=64,
        description="Cap the resolution of images: their longer side, in pixels, or for Qwen and "
        "Gemma 4 the side of a square of the same area. Default: the model's own.",
    )
    fetch_images: bool = Field(False, description="Download the images that rows name by a URL.")
    max_broken: float = Field(
        0.05,
        ge=0,
        le=1,
        description="Stop if more than this fraction of a file's rows is broken, too long or cut.",
    )

    _may_be_paths = field_validator("chat_template", "data_root", mode="before")(as_text)

    @field_validator("template_date", mode="before")
    @classmethod
    def _is_a_date(cls, value: object) -> str:
        return datetime.date.fromisoformat(str(value)).isoformat()

    @field_validator("encoding")
    @classmethod
    def _is_an_encoding(cls, value: str) -> str:
        try:
            "".encode(value)
        except LookupError:
            raise ValueError("Python knows no text encoding of that name") from None
        return codecs.lookup(value).name

    @field_validator("system")
    @classmethod
    def _is_whole_text(cls, value: str) -> str:
        return value.encode().decode()  # raises if the shell's bytes were not UTF-8

    @field_validator("prompt_column", "answer_column", "text_column", "subset", mode="before")
    @classmethod
    def _names_are_text(cls, value: object) -> object:
        return str(value) if isinstance(value, int) else value


class DeviceOptions(Options):
    """The options for the device, the precision and the memory budget."""

    device: Device = Field(
        "auto",
        description="The kind of device to compute on. `auto` takes CUDA, then MPS, then the CPU.",
    )
    precision: Literal["auto", "fp32", "bf16", "fp16", "int16"] = Field(
        "auto",
        description="The dtype to compute in. All but fp32 are mixed precision: trainable weights "
        "stay in fp32. int16 is for CPUs, and is finer than bf16.",
    )
    memory: str | None = Field(
        None,
        description="The memory budget, as `3GiB`: of each CUDA device, or else of the whole "
        "process. Default: what is free.",
    )

    @field_validator("memory")
    @classmethod
    def _is_a_size(cls, value: str) -> str:
        if _bytes(value) < 2**20:
            raise ValueError("it should be a size with its unit, as 3GiB or 800MB")
        return value

    @property
    def memory_bytes(self) -> int | None:
        """The memory budget in bytes, if one was given."""
        return _bytes(self.memory) if self.memory else None


class TaskOptions(Options):
    """The options for benchmarks with lm-eval."""

    tasks: list[str] | None = Field(
        None,
        description="The lm-eval tasks or groups to score, as `winogrande`. `NAME=FILE` takes a "
        "task's rows from a file, and `none` overrides a config file's tasks.",
    )
    few_shot: int | None = Field(
        None,
        ge=0,
        description="The number of few-shot examples before each item of a task. Default: the "
        "task's own.",
    )
    task_limit: int | None = Field(
        None, ge=1, description="Score only this many items of each task."
    )
    task_folder: str | None = Field(
        None, description="A folder with the YAML files of your own lm-eval tasks."
    )
    run_code: bool = Field(
        False,
        description="Allow tasks that run code written by the model on this machine, with no "
        "sandbox.",
    )

    _folder_may_be_a_path = field_validator("task_folder", mode="before")(as_text)

    @field_validator("tasks", mode="before")
    @classmethod
    def _split_tasks(cls, value: object) -> object:
        names = as_list(value)
        if not isinstance(names, list) or not all(isinstance(name, str) for name in names):
            return value
        parts = [part for name in names for part in ([name] if "=" in name else name.split(","))]
        return [part.strip() for part in parts if part.strip() not in ("", "none")]


class TokenizerOptions(Options):
    """The options for the tokenizer of a model that is pre-trained from scratch."""

    tokenizer: str | None = Field(
        None,
        description="For pre-training from scratch: use this other model's tokenizer. Default: "
        "MODEL's own.",
    )
    vocab_size: int | None = Field(
        None,
        gt=256,
        le=2**20,
        description="For pre-training from scratch: train a byte-level BPE tokenizer of this size "
        "on the data.",
    )

    _tokenizer_may_be_a_path = field_validator("tokenizer", mode="before")(as_text)


class PrepareOptions(TokenizerOptions, DataOptions):
    """The options of `prepare` and `inspect`."""


class RecallOptions(Options):
    """The options for measuring recall of facts."""

    questions: list[str] | None = Field(
        None,
        description="Files whose rows have a `question` and a short `answer`, to measure recall of "
        "facts on.",
    )

    _list_questions = field_validator("questions", mode="before")(as_list)


class MetricOptions(Options):
    """The options for scoring replies by the task's own metric."""

    metric: str | None = Field(
        None,
        description="What to judge by: `exact_match`, `macro_f1`, `json_valid`, `field_f1`, "
        "`tool_name`, `tool_call`, `final_number`, `fact_recall`, `edit_similarity`, `loss`, or "
        "`FILE.py:FUNCTION`. Default: by the data.",
    )
    samples: int | None = Field(
        None,
        ge=0,
        description="The number of rows that the model answers; 0 measures only the loss. Default "
        "in training: the held-out rows, or as many as are cheap, and 4 of free text. Elsewhere: "
        "every row.",
    )

    @field_validator("metric")
    @classmethod
    def _is_a_metric(cls, value: str) -> str:
        return _metric_name(value)


class RewardOptions(Options):
    """The options for scoring replies by rewards."""

    reward: list[str] | None = Field(
        None,
        min_length=1,
        description="For GRPO, what scores a reply: a built-in metric, as `final_number`, or "
        "`FILE.py:FUNCTION` with TRL's signature. Several are added up.",
    )
    max_new_tokens: int | None = Field(
        None,
        ge=1,
        description="The maximum number of tokens in a reply that is rewarded, or that a teacher "
        "writes. Default: 256, or for a teacher 512.",
    )

    reward_timeout: float = Field(
        300,
        gt=0,
        le=86400,
        description="Seconds to wait for a reward function to score one batch of replies.",
    )
    check_reward: bool = Field(
        True,
        description="Stop before a run if its reward functions pay more for an empty reply than "
        "for the data's right answers.",
    )

    _list_rewards = field_validator("reward", mode="before")(as_list)

    @field_validator("reward")
    @classmethod
    def _are_rewards(cls, value: list[str]) -> list[str]:
        names = [one if one.startswith(FROM_PYTHON) else _metric_name(one) for one in value]
        if unsuited := {"loss", "macro_f1"}.intersection(names):
            raise ValueError(f"{unsuited.pop()} is no score of a single reply")
        return names


class MeasureOptions(RewardOptions, MetricOptions, RecallOptions, TaskOptions, DataOptions):
    """The options of `Model.evaluate`."""


class EvaluateOptions(DeviceOptions, MeasureOptions):
    """The options of `evaluate`."""


class CompareOptions(DeviceOptions, RewardOptions, MetricOptions, DataOptions):
    """The options of `compare`."""

    trained_rows: bool = Field(
        False, description="Also score rows that a model was trained on, which flatter it."
    )


class ReplyOptions(Options):
    """The options for generating a reply."""

    system: str | None = Field(
        None, description="The system prompt. Default: the one that a run was trained with."
    )
    max_new_tokens: int = Field(512, ge=1, description="The maximum number of tokens in a reply.")
    temperature: float = Field(
        0.0,
        ge=0,
        description="The sampling temperature. 0, or anything below 1e-6, is greedy decoding.",
    )
    top_p: float = Field(
        1.0,
        gt=0,
        le=1,
        description="Nucleus sampling: sample from the likeliest tokens whose probabilities add up "
        "to this.",
    )
    seed: int | None = Field(
        None, ge=0, lt=2**63, description="The random seed, which makes sampling repeatable."
    )
    raw: bool = Field(
        False, description="Continue the prompt as plain text, without the chat template."
    )
    fetch_images: bool = Field(False, description="Download the images that are named by a URL.")


class GenerateOptions(DeviceOptions, ReplyOptions):
    """The options of `generate` and `chat`."""


class ExportOptions(Options):
    """The options of `export`."""

    to: Literal["hf", "adapter", "gguf"] | None = Field(
        None,
        description="The format: `hf` is a merged model for transformers, `adapter` the LoRA "
        "adapter alone for PEFT, and `gguf` a file for llama.cpp and Ollama. Default: gguf if the "
        "destination ends in `.gguf`, or else hf.",
    )
    dtype: Literal["auto", "fp32", "bf16", "fp16", "f32", "f16"] = Field(
        "auto",
        description="The dtype of the exported weights. `auto` keeps the stored dtype, unless "
        "rounding to it would lose part of the fine-tune; for GGUF it is fp16.",
    )
    quantize: Quantization | None = Field(
        None,
        description="Quantise a GGUF file's weights. All types but q8_0 need `llama-quantize`.",
    )
    check: bool = Field(
        True, description="Compare the export's outputs with the trained model's on a few prompts."
    )
    overwrite: bool = Field(False, description="Replace an earlier export.")
    public: bool = Field(
        False, description="Allow a public repository on the Hub. Without it, a new one is private."
    )
    system: str | None = Field(
        None,
        description="The system prompt that the export uses when a chat has none. Default: the "
        "one that the run was trained with.",
    )
    allow_failed: bool = Field(
        False, description="Upload a run whose verdict says that training failed."
    )

    @field_validator("dtype")
    @classmethod
    def _takes_llama_cpps_names(cls, value: str) -> str:
        return {"f32": "fp32", "f16": "fp16"}.get(value, value)


def _metric_name(value: str) -> str:
    if value.rpartition(":")[0].endswith(".py"):
        return value
    name = {"accuracy": "exact_match", "eval_loss": "loss"}.get(value.lower(), value.lower())
    if name not in METRICS:
        raise ValueError("it is no built-in metric, and not of the form FILE.py:FUNCTION")
    return name


def _bytes(size: str) -> int:
    try:
        return int(TypeAdapter(ByteSize).validate_python(size))
    except ValidationError:
        return 0
