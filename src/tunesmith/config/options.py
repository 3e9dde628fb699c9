"""Every option, once. The flag, the YAML key and the keyword all come from the fields here."""

import codecs
import datetime
import os
from typing import Literal

from pydantic import ByteSize, Field, TypeAdapter, ValidationError, field_validator

from tunesmith.config.parsing import Options

Precision = Literal["fp32", "bf16", "fp16"]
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
Device = Literal["auto", "cpu", "cuda", "mps", "xla"]


def as_text(value: object) -> object:
    """A path as its string. Any other value is left for pydantic to judge."""
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def as_list(value: object) -> object:
    """One name or path, or several, as a list of strings."""
    items = [value] if isinstance(value, str | os.PathLike) else value
    return [as_text(item) for item in items] if isinstance(items, list | tuple) else value


class DataOptions(Options):
    """How rows become tokens."""

    max_length: int | None = Field(
        None,
        ge=4,
        description="Most tokens in one sequence. Longer chats are cut and longer documents are "
        "split. Default: 2048, or the model's context if that is shorter.",
    )
    train_on_prompt: bool = Field(False, description="Put loss on prompts as well as on answers.")
    keep_special_tokens: bool = Field(
        False, description="Read control tokens that are spelled out in `text` rows as real ones."
    )
    prompt_column: str | None = Field(
        None, description="The column that holds the prompt, or several, as `title,body`."
    )
    answer_column: str | None = Field(None, description="The column that holds the answer.")
    text_column: str | None = Field(None, description="The column that holds a document.")
    system: str | None = Field(None, description="A system prompt for each chat that has none.")
    subset: str | None = Field(None, description="A Hub dataset's subset, or a workbook's sheet.")
    split: str | None = Field(None, description="A dataset's split. Default: train.")
    chat_template: str | None = Field(
        None,
        description="A Jinja file, or `builtin`, which carries tools, system turns and reasoning. "
        "Also `plain`, `chatml`, `thinking` and `own`. Default: the model's own.",
    )
    template_date: str | None = Field(
        None,
        description="The date for a template that writes one, as 2026-01-31. Default: the day "
        "on which this data was first read.",
    )
    code: bool | None = Field(
        None,
        description="Read DATA as source code: paths as headings, and no secrets. Default: if a "
        "file is code, or a folder is mostly code or has a project's manifest.",
    )
    fill_in_middle: float = Field(
        0.5,
        ge=0,
        le=1,
        description="The share of code that is rearranged for fill-in-the-middle, if the "
        "tokenizer has the tokens for it.",
    )
    encoding: str | None = Field(
        None,
        description="The character encoding of text files, as `cp1251` or `shift_jis`. Default: "
        "UTF-8, UTF-16, UTF-32 or Windows-1252, whichever the file is.",
    )
    remove_secrets: bool = Field(
        False, description="Take keys and passwords out of documents, as is always done for code."
    )
    fix_text: bool = Field(False, description="Mend text that was decoded wrongly, as `cafÃ©`.")
    max_broken: float = Field(
        0.05, ge=0, le=1, description="Stop if more than this share of a file's rows is broken."
    )

    _template_may_be_a_path = field_validator("chat_template", mode="before")(as_text)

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
    """Where and how a model computes."""

    device: Device = Field("auto", description="Where to compute.")
    precision: Literal["auto", "fp32", "bf16", "fp16"] = Field(
        "auto", description="The arithmetic. Weights that train are always kept in fp32."
    )
    memory: str | None = Field(
        None,
        description="The most memory to use, as `3GiB`: of a CUDA device, or else of the whole "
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
        return _bytes(self.memory) if self.memory else None


class TaskOptions(Options):
    """Which benchmarks lm-eval runs, and how."""

    tasks: list[str] | None = Field(
        None,
        description="lm-eval's tasks or groups, as `winogrande`. `NAME=FILE` takes a task's rows "
        "from a file, and `none` sets aside a config file's.",
    )
    few_shot: int | None = Field(
        None, ge=0, description="Solved items in front of each. Default: the task's own."
    )
    task_limit: int | None = Field(None, ge=1, description="Score only a task's first items.")
    task_folder: str | None = Field(None, description="A folder of your own tasks' YAML files.")
    run_code: bool = Field(
        False, description="Allow tasks that run the model's code on this machine, unconfined."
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
    """The tokenizer of a model that starts from scratch."""

    tokenizer: str | None = Field(
        None, description="From scratch: take this model's tokenizer. Default: MODEL's own."
    )
    vocab_size: int | None = Field(
        None,
        gt=256,
        le=2**20,
        description="From scratch: train a byte-level BPE tokenizer of this size on the data.",
    )

    _tokenizer_may_be_a_path = field_validator("tokenizer", mode="before")(as_text)


class PrepareOptions(TokenizerOptions, DataOptions):
    """The options of `prepare` and `inspect`."""


class RecallOptions(Options):
    """Which facts a model is asked for."""

    questions: list[str] | None = Field(
        None, description="Rows of a `question` and a short `answer`, to measure recall on."
    )

    _list_questions = field_validator("questions", mode="before")(as_list)


class WriteOptions(Options):
    """How `teach` writes its lessons."""

    teacher: str | None = Field(
        None,
        description="Who writes them: another model, or the URL of an OpenAI-compatible server, "
        "which is then sent the documents. Default: MODEL itself.",
    )
    teacher_model: str | None = Field(None, description="That server's model, if it has several.")
    teacher_timeout: float = Field(120, gt=0, le=86400, description="Seconds to wait for a reply.")
    subject: str | None = Field(
        None, description="What the documents are about. Default: each one's title."
    )
    wordings: int | None = Field(
        None,
        ge=1,
        le=100,
        description="About how many questions to write for a sentence. Default: 8, and down to 4 "
        "for long documents.",
    )
    write_only: bool = Field(False, description="Stop before training, to read or edit them.")

    _teacher_may_be_a_path = field_validator("teacher", mode="before")(as_text)


class MeasureOptions(RecallOptions, TaskOptions, DataOptions):
    """What a model is measured on."""


class EvaluateOptions(DeviceOptions, MeasureOptions):
    """The options of `evaluate`."""


class ReplyOptions(Options):
    """How a reply is written."""

    system: str | None = Field(None, description="A system prompt.")
    max_new_tokens: int = Field(512, ge=1, description="Most tokens in a reply.")
    temperature: float = Field(0.0, ge=0, description="0 is greedy; above 0 samples.")
    top_p: float = Field(
        1.0, gt=0, le=1, description="Sample from the likeliest tokens that add up to this share."
    )
    seed: int | None = Field(None, ge=0, lt=2**63, description="Makes sampling repeatable.")
    raw: bool = Field(False, description="Continue the prompt as text, without the chat template.")


class GenerateOptions(DeviceOptions, ReplyOptions):
    """The options of `generate` and `chat`."""


class ExportOptions(Options):
    """The options of `export`."""

    to: Literal["hf", "adapter", "gguf"] | None = Field(
        None,
        description="A whole model for transformers, the adapter alone for PEFT, or a file for "
        "llama.cpp and Ollama. Default: gguf if the destination ends in `.gguf`, or else hf.",
    )
    dtype: Literal["auto", "fp32", "bf16", "fp16", "f32", "f16"] = Field(
        "auto",
        description="The type of a whole model's weights. auto keeps the stored type, unless "
        "rounding to it would lose part of the tune. For GGUF it is fp16.",
    )
    quantize: Quantization | None = Field(
        None, description="GGUF's weights in fewer bits. All but q8_0 need `llama-quantize`."
    )
    check: bool = Field(
        True, description="Run the export and the trained model on a few prompts, and compare."
    )
    overwrite: bool = Field(False, description="Replace an earlier export.")
    public: bool = Field(False, description="Let everyone see a repository on the Hub.")

    @field_validator("dtype")
    @classmethod
    def _takes_llama_cpps_names(cls, value: str) -> str:
        return {"f32": "fp32", "f16": "fp16"}.get(value, value)


def _bytes(size: str) -> int:
    try:
        return int(TypeAdapter(ByteSize).validate_python(size))
    except ValidationError:
        return 0
