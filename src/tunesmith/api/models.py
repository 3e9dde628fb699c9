"""The functions that use a model: each opens it with `load`, and calls one method."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Unpack, overload

from tunesmith.api.load import Model, Prompt, Tools
from tunesmith.config import (
    DeviceOptions,
    EvaluateOptions,
    GenerateOptions,
    Options,
    PredictOptions,
)
from tunesmith.config.keywords import (
    DeviceKeywords,
    EvaluateKeywords,
    ExportKeywords,
    GenerateKeywords,
    PredictKeywords,
)
from tunesmith.data.sources.find import (
    Data,
    PathLike,
)
from tunesmith.data.sources.objects import MapRecord
from tunesmith.evaluation.result import Evaluation
from tunesmith.inference.generate import OnText, Reply
from tunesmith.prediction.job import Predictions
from tunesmith.reports import chatting, terminal


def load(target: PathLike, **options: Unpack[DeviceKeywords]) -> Model:
    """Open a run, a checkpoint, a PEFT adapter or a model. `options` say where it runs."""
    return Model(target, **options)


def evaluate(
    target: PathLike,
    data: Data | None = None,
    *,
    map_record: MapRecord | None = None,
    **options: Unpack[EvaluateKeywords],
) -> Evaluation:
    """Measure the loss and the metric on `data`, recall of `questions`, and lm-eval's `tasks`."""
    given = dict(options)
    function = given.pop("metric") if callable(given.get("metric")) else None
    placement, rest = _divide(given, EvaluateOptions)
    rest |= {"metric": function} if function else {}
    return load(target, **placement).evaluate(data, map_record=map_record, **rest)


@overload
def generate(  # type: ignore[overload-overlap]
    target: PathLike,
    prompt: Prompt,
    *,
    tools: Tools = (),
    images: object = (),
    on_text: OnText | None = None,
    **options: Unpack[GenerateKeywords],
) -> Reply: ...
@overload
def generate(
    target: PathLike,
    prompt: Sequence[Prompt],
    *,
    tools: Tools = (),
    **options: Unpack[GenerateKeywords],
) -> list[Reply]: ...
def generate(
    target: PathLike,
    prompt: Any,
    *,
    tools: Tools = (),
    images: object = (),
    on_text: OnText | None = None,
    **options: Unpack[GenerateKeywords],
) -> Reply | list[Reply]:
    """Reply to a question or a list of messages, or to each of a list of those.

    For a single prompt, `on_text` gets each piece as it is written, and `images` are shown with it.
    """
    placement, rest = _divide(options, GenerateOptions)
    return load(target, **placement).generate(
        prompt, tools=tools, images=images, on_text=on_text, **rest
    )


def predict(
    target: PathLike, data: Data, output: PathLike, **options: Unpack[PredictKeywords]
) -> Predictions:
    """Write the rows of `data` to the file `output`, each with the reply as its `prediction`."""
    placement, rest = _divide(options, PredictOptions)
    return load(target, **placement).predict(data, output, **rest)


@terminal.showing()
def chat(target: PathLike, **options: Unpack[GenerateKeywords]) -> chatting.Turns:
    """Talk to `target` on standard input and output. Returns the conversation."""
    placement, rest = _divide(options, GenerateOptions)
    return load(target, **placement).chat(**rest)


def export(target: PathLike, output: PathLike, **options: Unpack[ExportKeywords]) -> Path | str:
    """Write `target` for transformers, PEFT or llama.cpp: to a folder, a URL or `hf://user/repo`."""
    return load(target).export(output, **options)


@terminal.showing()
def _divide(
    options: Mapping[str, Any], kind: type[Options]
) -> tuple[dict[str, Any], dict[str, Any]]:
    """Check the options, and divide them into those of `load` and those of the method."""
    given = kind.parse(options).model_dump(exclude_unset=True)
    placement = {k: v for k, v in given.items() if k in DeviceOptions.model_fields}
    return placement, {k: v for k, v in given.items() if k not in placement}
