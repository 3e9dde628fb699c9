"""One export: its model, its format, and what the model's run says about it."""

import json
import logging
import re
from contextlib import suppress
from datetime import date
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from tunesmith import storage
from tunesmith.config import ExportOptions
from tunesmith.data.formats.content import Message
from tunesmith.data.store import TokenStore
from tunesmith.data.tokenize.loading import PROBE
from tunesmith.errors import ModelError
from tunesmith.exporters.metadata import Metadata
from tunesmith.inference.prompts import conversation
from tunesmith.inference.request import prompt_ids
from tunesmith.models.sources import Target
from tunesmith.models.targets import find_base
from tunesmith.ops.sequence import TokenSequence
from tunesmith.runs.folder import RunFolder, find_weights, require_finished
from tunesmith.setup.saved_model import SavedModel
from tunesmith.vision.processor import Processor, has_files

log = logging.getLogger(__name__)

RECORD = "tunesmith-export.json"
CHAT = (
    Message("user", "What is 12 + 30?"),
    Message("assistant", "It is 42."),
    Message("user", "Name a river, in one word."),
)

_TEXT = "In the year 1871, the river froze from the old mill down to the sea, and nobody"
_PROMPTS, _EXAMPLES = 3, 64  # an export is checked on the 3 shortest of the first 64 examples
_WITH_PROJECTOR = ("idefics3", "smolvlm")
_FRONT_MATTER = re.compile(r"\A\s*---\n(.*?\n)---", re.DOTALL)
_LICENCE = re.compile(r"^license:\s*(?:-\s*)?[\"']?([\w.+-]+)", re.MULTILINE)


class Origin(NamedTuple):
    """The base model that fine-tuning started from."""

    name: str
    revision: str | None
    licence: str | None


class ExportJob:
    """What to export, and where to. `output` is a path or a URL."""

    def __init__(self, model: SavedModel, output: str, options: ExportOptions) -> None:
        require_finished(model.name)
        self.target, self.run, self.settings = model.target, model.run, model.settings
        self.output, self.options = output, options
        self.kind = options.kind_of(output)
        path = Path(output) if "://" in output else storage.local_path(output).resolve()
        self.name = re.sub(r"(?i)\.gguf$", "", path.name)

        trained = model.prompting.with_system(options.system)
        trained.remark_on_system(model.name)
        if options.system:  # which the template may refuse
            prompt_ids(model.chat, conversation("?", trained), None)
        chats = bool(options.system) or not model.chat.is_plain
        self.metadata = Metadata(model.target.base, model.chat, chats, trained)

        run, weights = model.run, Path(find_weights(model.name)).expanduser().resolve()
        summary = run.read_summary() if run else None
        self.is_checkpoint = run is not None and not run.is_named(str(weights.parent))
        self.summary = None if self.is_checkpoint else summary  # it describes only the result
        record = _read_record(Path((self.target.adapter or self.target.base).name))
        self.verdict: str | None = record.get("verdict")  # an export remembers its run's
        if summary and summary.verdict:
            self.verdict = summary.verdict.status
        self.tokens = TokenStore(run.train_tokens) if run and run.train_tokens.exists() else None
        self.has_images = bool(self.tokens and len(self.tokens.pictures))

    @cached_property
    def origin(self) -> Origin | None:
        """The base model to credit, which is `target` itself if tunesmith did not train it."""
        repository = self.target.base.repository
        name, revision = repository.name, repository.commit
        if start := _start(self.target, self.run):
            name, revision, _ = start
            with suppress(ModelError):
                repository = find_base(*start).base.repository
        elif self.run or _read_record(repository.folder):
            return None
        with suppress(ModelError, OSError):
            card = repository.fetch("README.md")[0].read_text("utf-8-sig", "replace")
            if (front := _FRONT_MATTER.match(card)) and (licence := _LICENCE.search(front[1])):
                return Origin(name, revision, licence[1])
        return Origin(name, revision, None)

    @cached_property
    def examples(self) -> list[TokenSequence]:
        """The run's first examples, shortest first."""
        if (tokens := self.tokens) is None:
            return []
        return sorted((tokens[n][0] for n in range(min(len(tokens), _EXAMPLES))), key=len)

    @property
    def prompts(self) -> list[list[int]]:
        """Token ids to check the export on: short examples without their images, or our own."""
        if self.examples:
            return [example.ids[example.ids >= 0].tolist() for example in self.examples[:_PROMPTS]]
        chat = self.metadata.chat
        text = [*chat.tokenizer.start_ids, *chat.tokenizer.encode(_TEXT)]
        return [chat.prompt_ids(CHAT) if self.metadata.chats else text]

    @property
    def texts(self) -> list[str]:
        """Texts to check another program's tokenizer on."""
        return [PROBE, *map(self.metadata.chat.tokenizer.decode, self.prompts)]

    @property
    def chats(self) -> list[tuple[list[dict[str, Any]], list[int]]]:
        """Bare chats, each with the prompt that another program must make of it by itself."""
        trained = self.metadata.prompting
        chat, found = trained.dated(self.metadata.chat.on(date.today())), []
        for turns in (CHAT[:1], CHAT) if self.metadata.chats else ():
            messages = [{"role": turn.role, "content": turn.content} for turn in turns]
            found.append((messages, chat.ids_to_answer(trained.completed(turns, None))))
        return found

    @property
    def processor(self) -> Processor | None:
        """The model's image processor, if its files are there."""
        processor = self.metadata.chat.processor
        return processor if processor and has_files(processor.folder) else None

    @property
    def projector(self) -> Processor | None:
        """The processor, if GGUF gets an `mmproj` file with which llama.cpp reads images."""
        processor = self.processor
        return processor if processor and processor.model_type in _WITH_PROJECTOR else None


def base_of(target: Target, run: RunFolder | None) -> Target | None:
    """The model that `target` was tuned from, if it is still available and unchanged."""
    try:
        return find_base(*start) if (start := _start(target, run)) else None
    except ModelError as error:
        log.warning(f"The base model is left out. {error.problem}")
        return None


def _start(target: Target, run: RunFolder | None) -> tuple[str, str | None, Path | None] | None:
    """The base model's name and revision, and the file that records them."""
    if target.adapter:
        return target.base.name, target.base.revision(), None
    if run:
        model = run.read_settings().model
        is_tuned = model.name and not model.from_scratch
        return (str(model.name), model.revision, run.config) if is_tuned else None
    folder = target.base.repository.folder
    record = _read_record(folder)
    origin = record.get("tuned_from") or {}
    if not (name := origin.get("name")):
        return None
    of_the_merge = record.get("revision") if record.get("base") == name else None
    return name, origin.get("revision") or of_the_merge, folder / RECORD


def _read_record(folder: Path) -> dict[str, Any]:
    """An export's record, or an empty dict if the folder has none."""
    with suppress(OSError, ValueError, TypeError):
        return dict(json.loads((folder / RECORD).read_bytes()))
    return {}
