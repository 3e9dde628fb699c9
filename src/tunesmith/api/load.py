"""`load`, and the `Model` and `Run` that it and `train` return."""

import tempfile
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, Unpack, overload

import transformers

from tunesmith import storage
from tunesmith.api.chat import chat
from tunesmith.api.evaluate import evaluate
from tunesmith.api.export import export
from tunesmith.api.generate import Prompt, Tools, generate
from tunesmith.api.predict import Table, predict
from tunesmith.config import DeviceOptions
from tunesmith.config.keywords import (
    DeviceKeywords,
    ExportKeywords,
    MeasureKeywords,
    ReplyKeywords,
    RowKeywords,
)
from tunesmith.data.sources.find import Data, PathLike
from tunesmith.data.sources.source import MapRecord
from tunesmith.evaluation.result import Evaluation
from tunesmith.inference.generate import OnText, Reply
from tunesmith.models.build import model_class
from tunesmith.prediction.job import Predictions
from tunesmith.reports import conversation, notebook, outcome, terminal
from tunesmith.runs.folder import RunFolder, fetch_target, run_around
from tunesmith.runs.summary import Summary
from tunesmith.setup.saved_model import SavedModel, model_name


class Model:
    """A run, a checkpoint, an adapter or a model. Its weights load when they are first needed.

    Each method is the function of its name, and keeps the weights loaded for the next call.
    """

    @terminal.showing()
    def __init__(self, target: PathLike, **options: Unpack[DeviceKeywords]) -> None:
        self._saved = SavedModel(target, DeviceOptions.parse(options))

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self._saved.name!r})"

    def __fspath__(self) -> str:
        """Lets it stand as MODEL or TARGET in any of the functions."""
        return self._saved.name

    @cached_property
    def model(self) -> "transformers.PreTrainedModel":
        """A stock transformers model on the CPU, with any adapter merged in, as `export` writes it.

        It is a copy: to change it changes neither the run nor what the methods here reply.
        """
        with tempfile.TemporaryDirectory(dir=storage.private_cache("merged")) as scratch:
            folder = self.export(Path(scratch, "model"), check=False)
            auto_class = model_class(transformers.AutoConfig.from_pretrained(folder))
            model: transformers.PreTrainedModel = auto_class.from_pretrained(
                folder, dtype="auto", disable_mmap=True
            )
        model.name_or_path = model.config.name_or_path = self._saved.name
        return model

    @cached_property
    def tokenizer(self) -> "transformers.PreTrainedTokenizerFast":
        """A stock transformers tokenizer, whose chat template gives the prompts of training."""
        chat = self._saved.chat
        template = None if chat.is_plain else self._saved.prompting.exported_template(chat)
        with tempfile.TemporaryDirectory() as folder:
            chat.tokenizer.save(Path(folder), template)
            return transformers.AutoTokenizer.from_pretrained(folder)

    @overload
    def generate(  # type: ignore[overload-overlap]
        self,
        prompt: Prompt,
        *,
        tools: Tools = (),
        images: object = (),
        on_text: OnText | None = None,
        **options: Unpack[ReplyKeywords],
    ) -> Reply: ...
    @overload
    def generate(
        self, prompt: Sequence[Prompt], *, tools: Tools = (), **options: Unpack[ReplyKeywords]
    ) -> list[Reply]: ...
    def generate(
        self,
        prompt: Any,
        *,
        tools: Tools = (),
        images: object = (),
        on_text: OnText | None = None,
        **options: Unpack[ReplyKeywords],
    ) -> Reply | list[Reply]:
        """Reply to a question or to a list of messages, or to each of a list of those."""
        return generate(self._saved, prompt, tools=tools, images=images, on_text=on_text, **options)

    @overload
    def predict(
        self, data: Data, output: PathLike, **options: Unpack[RowKeywords]
    ) -> Predictions: ...
    @overload
    def predict(
        self, data: Table, output: None = None, **options: Unpack[RowKeywords]
    ) -> Table: ...
    @overload
    def predict(
        self, data: Data, output: None = None, **options: Unpack[RowKeywords]
    ) -> list[dict[str, Any]]: ...
    def predict(
        self, data: Any, output: PathLike | None = None, **options: Unpack[RowKeywords]
    ) -> Predictions | Table | list[dict[str, Any]]:
        """Return `data` with a `prediction` for each row, or write that to the file `output`."""
        return predict(self._saved, data, output, **options)

    def chat(self, **options: Unpack[ReplyKeywords]) -> conversation.Turns:
        """Talk on standard input and output. Returns the conversation."""
        return chat(self._saved, **options)

    def evaluate(
        self,
        data: Data | None = None,
        *,
        map_record: MapRecord | None = None,
        **options: Unpack[MeasureKeywords],
    ) -> Evaluation:
        """Measure the loss and the metric on `data`, recall of `questions`, and `tasks`."""
        return evaluate(self._saved, data, map_record=map_record, **options)

    def export(self, output: PathLike, **options: Unpack[ExportKeywords]) -> Path | str:
        """Write a model for transformers, an adapter for PEFT, or a GGUF file for llama.cpp."""
        return export(self._saved, output, **options)


class Run(Model):
    """A finished run: its result, its folder as `path`, and its figures as `summary`.

    `output` is the folder as it was named. If that is a URL, `path` is its copy on this machine.
    """

    def __init__(
        self, folder: RunFolder, summary: Summary, **options: Unpack[DeviceKeywords]
    ) -> None:
        super().__init__(folder.path, **options)
        self.path: Path = folder.path if folder.is_remote else Path(folder.name)
        self.output: str = folder.name
        self.summary: Summary = summary
        self._report = folder.report

    def _repr_html_(self) -> str | None:
        """Has a notebook show the report."""
        return notebook.framed(self._report, outcome.describe(self.summary, self.path))


@terminal.showing()
def load(target: PathLike, **options: Unpack[DeviceKeywords]) -> Model:
    """Open a run, a checkpoint, a PEFT adapter or a model. `options` say where it runs.

    A finished run comes back as a `Run`, with its `summary`.
    """
    local = fetch_target(model_name(target))
    run = run_around(local)
    if run and run.is_named(local) and (summary := run.read_summary()):
        return Run(RunFolder(model_name(target)), summary, **options)
    return Model(local, **options)
