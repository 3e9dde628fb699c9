"""`load`, and the `Model` and `Run` that it and `train` return."""

import inspect
import tempfile
from collections.abc import Callable
from functools import cached_property, wraps
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar, Unpack, cast

from tunesmith import storage
from tunesmith.api.chat import chat
from tunesmith.api.evaluate import evaluate
from tunesmith.api.export import export
from tunesmith.api.generate import generate
from tunesmith.api.predict import predict
from tunesmith.config import DeviceOptions
from tunesmith.config.keywords import DeviceKeywords
from tunesmith.data.sources.find import PathLike
from tunesmith.models.sources import model_name
from tunesmith.reports import notebook, outcome, terminal
from tunesmith.runs.folder import RunFolder, fetch_target, run_around
from tunesmith.runs.summary import Summary

if TYPE_CHECKING:
    import transformers

Command = TypeVar("Command", bound=Callable[..., Any])


def _as_method(command: Command) -> Command:
    """A command as a method of `Model`, which gives it the open model as its `target`."""

    @wraps(command)
    def method(self: "Model", *arguments: Any, **options: Any) -> Any:
        return command(self._saved, *arguments, **options)

    method.__doc__ = f"`tunesmith.{command.__name__}`, with this model as its `target`."
    signature = inspect.signature(command)
    target, *rest = signature.parameters.values()
    parameters = [target.replace(name="self"), *rest]
    vars(method)["__signature__"] = signature.replace(parameters=parameters)
    return cast(Command, method)


class Model:
    """A run, a checkpoint, an adapter or a model. Its weights load when they are first needed.

    Each method is the function of its name, and keeps the weights loaded for the next call.
    """

    generate = _as_method(generate)
    predict = _as_method(predict)
    chat = _as_method(chat)
    evaluate = _as_method(evaluate)
    export = _as_method(export)

    @terminal.showing()
    def __init__(self, target: PathLike, **options: Unpack[DeviceKeywords]) -> None:
        placement = DeviceOptions.parse(options)
        from tunesmith.setup.saved_model import SavedModel

        self._saved = SavedModel(target, placement)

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
        import transformers

        from tunesmith.models.build import model_class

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
        import transformers

        chat = self._saved.chat
        template = None if chat.is_plain else self._saved.prompting.exported_template(chat)
        with tempfile.TemporaryDirectory() as folder:
            chat.tokenizer.save(Path(folder), template)
            return transformers.AutoTokenizer.from_pretrained(folder)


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
