"""The options of `predict` and `serve`."""

from pydantic import Field, field_validator

from tunesmith.config.base import Options
from tunesmith.config.data import DataOptions, DeviceOptions, ReplyOptions, as_list, as_text

_DATA = DataOptions.model_fields


class RowOptions(ReplyOptions):
    """The options of `Model.predict`."""

    prompt_column: str | None = Field(
        None,
        description="The column that holds the prompt, or several, as `title,body`. Default: the "
        "run's own, or else found by its name.",
    )
    known_labels: bool = Field(
        False,
        description="Keep each reply to the labels that the run was trained on, and add its "
        "probability.",
    )
    labels: list[str] | None = Field(
        None,
        min_length=2,
        description="Keep each reply to these labels, and add its probability.",
    )
    subset: str | None = _DATA["subset"]  # type: ignore[assignment]
    split: str | None = _DATA["split"]  # type: ignore[assignment]
    encoding: str | None = _DATA["encoding"]  # type: ignore[assignment]
    as_is: bool = _DATA["as_is"]  # type: ignore[assignment]
    data_root: str | None = _DATA["data_root"]  # type: ignore[assignment]
    max_broken: float = _DATA["max_broken"]  # type: ignore[assignment]
    overwrite: bool = Field(
        False, description="Replace the output, and any unfinished predictions with other options."
    )

    _list_labels = field_validator("labels", mode="before")(as_list)
    _may_be_a_path = field_validator("data_root", mode="before")(as_text)

    @field_validator("labels")
    @classmethod
    def _are_not_blank(cls, value: list[str]) -> list[str]:
        if not all(label.strip() for label in value):
            raise ValueError("a label cannot be blank")
        return value


class PredictOptions(DeviceOptions, RowOptions):
    """The options of `predict`."""


class _ServerOptions(Options):
    port: int = Field(8000, ge=0, lt=2**16, description="The port; 0 takes any that is free.")
    host: str = Field(
        "127.0.0.1",
        min_length=1,
        description="The address to listen on. Any but this machine's loopback needs `api_key`.",
    )
    api_key: str | None = Field(
        None,
        min_length=1,
        description="The key that clients must send. Default: $TUNESMITH_API_KEY, or none.",
    )
    base: bool = Field(True, description="Also serve the model that each TARGET was tuned from.")
    max_length: int | None = Field(
        None,
        ge=4,
        description="The most tokens in a prompt and its reply together. Default: 4096, or the "
        "model's context length if that is shorter.",
    )
    max_batch: int = Field(
        32,
        ge=1,
        le=512,
        description="The most replies that one base model writes at once, if memory allows.",
    )
    max_queue: int = Field(
        256, ge=1, description="The most replies that may wait. Requests beyond that get a 429."
    )


class ServeOptions(DeviceOptions, _ServerOptions):
    """The options of `serve`."""
