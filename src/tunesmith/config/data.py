"""The `data` group: how files are read, and how their rows become tokens."""

import codecs
import datetime
from typing import Annotated

from pydantic import BeforeValidator, Field, field_validator

from tunesmith.config.base import Group, Names, Options, PathText

# YAML and Python give a column that is called 2024 as a number.
Column = Annotated[
    str | None, BeforeValidator(lambda name: str(name) if isinstance(name, int) else name)
]


class FileOptions(Options):
    """The options for opening data, which every command that reads some has."""

    title = "Reading the data"

    subset: Column = None
    """The subset (config) of a Hub dataset, or the sheet of a workbook."""

    split: str | None = None
    """The split of a dataset to read. Default: train."""

    encoding: str | None = None
    """The character encoding of text files, as `cp1251` or `shift_jis`. Default: UTF-8, or what the
    file's byte-order mark says."""

    as_is: bool = False
    """Read a file as it is where tunesmith would stop and ask: a workbook's hidden rows and
    columns, a quoted cell that looks like rows, a PDF without its scanned pages."""

    data_root: PathText = None
    """A folder whose files the data may name, by an image's path or by a link. Default: only the
    data's own folder."""

    max_broken: float = Field(0.05, ge=0, le=1)
    """Stop if more than this fraction of a file's rows is broken, too long or cut."""

    @field_validator("encoding")
    @classmethod
    def _is_an_encoding(cls, value: str) -> str:
        try:
            "".encode(value)
        except LookupError:
            raise ValueError("Python knows no text encoding of that name") from None
        return codecs.lookup(value).name


class ContentOptions(FileOptions):
    """The options that say what of a row is trained."""

    prompt_column: Column = None
    """The column that holds the prompt, or several, as `title,body`. Default: found by its name."""

    answer_column: Column = None
    """The column that holds the answer. Default: found by its name."""

    text_column: Column = None
    """The column that holds plain text, all of which is trained."""

    code: bool | None = None
    """Read DATA as source code, with paths as headings. Default: on if a file is code, or a folder
    is mostly code or has a project's manifest."""

    fill_in_middle: float = Field(0.5, ge=0, le=1)
    """The fraction of code that is rearranged for fill-in-the-middle (FIM), if the tokenizer has
    FIM tokens."""

    keep_secrets: bool = False
    """Train the keys and passwords that are found, and do not remove them."""

    fix_text: bool = False
    """Repair mojibake, such as `cafÃ©`."""


class TokenOptions(ContentOptions):
    """The options that say how a row's content becomes tokens."""

    title = "Chat template, tokens and images"

    max_length: int | None = Field(None, ge=4)
    """The maximum sequence length, in tokens. Longer chats are truncated and longer documents are
    split. Default: 2048, or more if the chats need it, within the model's context length."""

    system: str | None = None
    """A system prompt for each chat that has none."""

    chat_template: PathText = None
    """The chat template: a Jinja file, or `builtin`, which supports tools, system turns and
    reasoning, or `plain`, `chatml`, `thinking` or `own`. Default: the model's own."""

    template_date: str | None = None
    """The date for a chat template that writes one, as 2026-01-31. Default: the day on which this
    data was first read."""

    train_on_prompt: bool = False
    """Compute the loss on prompts too. Without it, they are masked and only answers are trained."""

    keep_special_tokens: bool = False
    """Tokenise special tokens that are spelled out in `text` rows as special tokens, and not as
    plain text."""

    max_image_size: int | None = Field(None, ge=64)
    """Cap the resolution of images: their longer side, in pixels, or for Qwen and Gemma 4 the side
    of a square of the same area. Default: the model's own."""

    fetch_images: bool = False
    """Download the images that rows name by a URL."""

    @field_validator("template_date", mode="before")
    @classmethod
    def _is_a_date(cls, value: object) -> str:
        return datetime.date.fromisoformat(str(value)).isoformat()

    @field_validator("system")
    @classmethod
    def _is_whole_text(cls, value: str) -> str:
        return value.encode().decode()  # raises if the shell's bytes were not UTF-8


class DataGroup(Group, TokenOptions):
    """What a run trains on."""

    title = "Reading the data"

    sources: Names = Field(None, alias="data")
    """The training data: files, folders, patterns, URLs or Hub datasets."""

    weights: list[float] | None = None
    """Mixing weights, one for each DATA, as `3 1`: each source's share of an epoch's examples.
    Smaller sources repeat to fill theirs. Default: each example once."""

    shuffle: bool = True
    """Shuffle the examples anew in each epoch."""

    stream: bool = False
    """Stream DATA while training, rather than tokenising all of it first. It needs `max_steps`."""

    @field_validator("weights")
    @classmethod
    def _are_shares(cls, value: list[float]) -> list[float]:
        if not all(weight > 0 for weight in value):
            raise ValueError("each should be above 0")
        return value
