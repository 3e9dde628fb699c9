"""Model and Run, which `load` and `train` return."""

import gc
import logging
import os
from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, Unpack

from tunesmith import storage
from tunesmith.api.arguments import model_name
from tunesmith.config import (
    DataOptions,
    DeviceOptions,
    ExportOptions,
    MeasureOptions,
    ReplyOptions,
)
from tunesmith.config.keywords import DeviceKeywords, ExportKeywords, MeasureKeywords, ReplyKeywords
from tunesmith.data import validation
from tunesmith.data.batching.ordering import Subset
from tunesmith.data.chat.chat_format import ChatFormat
from tunesmith.data.formats import messages
from tunesmith.data.formats.content import BrokenRowError, Conversation, Message
from tunesmith.data.formats.tools import read_tools
from tunesmith.data.readers.records import LimitError, as_json
from tunesmith.data.sources.find import Data, PathLike, require_sources
from tunesmith.data.sources.objects import MapRecord
from tunesmith.data.store import TokenStore
from tunesmith.data.tokenize.preparing import prepare
from tunesmith.errors import ConfigError, DataError, ModelError
from tunesmith.evaluation import recall
from tunesmith.evaluation.harness import Scores, load_tasks
from tunesmith.evaluation.loss import measure_loss
from tunesmith.export import agreement, destination, uploading
from tunesmith.export.job import ExportJob, Origin
from tunesmith.export.metadata import Metadata
from tunesmith.export.writers import WRITERS
from tunesmith.inference import generate
from tunesmith.inference.generate import OnText, Reply
from tunesmith.inference.loaded import LoadedModel
from tunesmith.models.sources import find_repository
from tunesmith.models.targets import Target, find_target
from tunesmith.reports import chatting, terminal
from tunesmith.reports.card import Card, licence_of
from tunesmith.reports.evaluating import Evaluation
from tunesmith.runs.folder import RunFolder, Summary, fetch_target, find_weights, run_around
from tunesmith.setup.preprocessing import chat_format, encoding

if TYPE_CHECKING:
    from tunesmith.evaluation.harness.tasks import Tasks

log = logging.getLogger(__name__)

Prompt = str | Sequence[Mapping[str, Any]]


class Model:
    """A run, a checkpoint, an adapter or a model. Its weights load when they are first needed."""

    @terminal.showing()
    def __init__(self, target: PathLike, **options: Unpack[DeviceKeywords]) -> None:
        self._options = DeviceOptions.parse(options)
        self._name = fetch_target(model_name(target))
        self._target: Target = find_target(find_weights(self._name))
        self._run = run.read_settings() if (run := run_around(self._name)) else None
        self._as_trained = {"system": self._run.system if self._run else None}

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self._name!r})"

    def __fspath__(self) -> str:
        """Lets it stand as MODEL or TARGET in any of the functions."""
        return self._name

    @terminal.showing()
    def generate(
        self,
        prompt: Prompt,
        *,
        tools: Sequence[Mapping[str, Any]] = (),
        on_text: OnText | None = None,
        **options: Unpack[ReplyKeywords],
    ) -> Reply:
        """Reply to a question or to a list of messages, greedily unless `temperature` is set.

        A model with no chat template continues a text prompt instead.
        """
        chosen, chat = ReplyOptions.parse({**self._as_trained, **options}), self._chat
        continuing = isinstance(prompt, str) and (
            chosen.raw or (chat.is_plain and not chosen.system)
        )
        is_text = isinstance(prompt, str) and continuing
        turns = str(prompt) if is_text else _conversation(prompt, chosen.system, tools)
        context = self._target.base.context
        ids = generate.prompt_ids(chat, turns, context)
        if context:
            room = min(chosen.max_new_tokens, context - len(ids))
            chosen = chosen.model_copy(update={"max_new_tokens": room})
        stops = chat.declared_stops if continuing else chat.stop_ids
        loaded = self._loaded
        with loaded.for_generation(len(ids), chosen.max_new_tokens) as model:
            return generate.write(
                model, loaded.compute, chat.tokenizer, ids, stops, chosen, on_text
            )

    @terminal.showing()
    def chat(self, **options: Unpack[ReplyKeywords]) -> chatting.Turns:
        """Talk on standard input and output, with `generate`'s options. Returns the turns."""
        continuing = ReplyOptions.parse(options).raw or self._chat.is_plain
        if continuing:
            log.warning("With no chat template, the model continues each line as plain text.")
        with self._loaded.for_generation(1, 1):
            pass  # loads the weights before the first prompt, not after it
        return chatting.converse(
            lambda turns, on_text: self.generate(
                turns[-1]["content"] if continuing else turns, on_text=on_text, **options
            )
        )

    @terminal.showing()
    def evaluate(
        self,
        data: Data | None = None,
        *,
        map_record: MapRecord | None = None,
        **options: Unpack[MeasureKeywords],
    ) -> Evaluation:
        """Measure the loss on the tokens of `data` that training would learn, recall, and tasks.

        The model that this one was tuned from is scored on the tasks too.
        """
        chosen = MeasureOptions.parse({**self._as_trained, **options})
        if data is None and not (chosen.tasks or chosen.questions):
            raise ConfigError(
                "There is nothing to evaluate on.", "Give --data, --questions or --tasks."
            )
        tasks, context = load_tasks(chosen), self._target.base.context
        asked = recall.from_files("question", chosen.questions, self._chat, chosen, context)
        result = Evaluation() if data is None else self._measure(data, chosen, map_record)
        if asked:
            result = result.with_answers(
                asked, recall.ask(self._loaded, self._chat, asked, context)
            )
        if tasks is None:
            return result
        result = replace(
            result, tasks=_score(tasks, self._name, self._target, self._chat, self._loaded)
        )
        if base := self._base():
            del self._loaded  # both need not fit at once
            gc.collect()
            scores = _score(
                tasks, base.base.name, base, chat_format(base), LoadedModel(base, self._options)
            )
            result = replace(result, base=base.base.name, base_tasks=scores)
        return result

    @terminal.showing()
    def export(self, output: PathLike, **options: Unpack[ExportKeywords]) -> Path | str:
        """Write a model for transformers, an adapter for PEFT, or a GGUF file for llama.cpp.

        Returns the path, or the URL if `output` is one.
        """
        chosen, output = ExportOptions.parse(options), os.fspath(output)
        kind = chosen.to or ("gguf" if output.lower().endswith(".gguf") else "hf")
        if chosen.quantize and kind != "gguf":
            raise ConfigError("Only GGUF files are quantised.", "Add --to gguf.")
        with (
            storage.explained(output, "then export again"),
            uploading.placed(output, kind, chosen) as to,
        ):
            run, chats = run_around(self._name), not self._chat.is_plain
            tokens = TokenStore(run.train_tokens) if run and run.train_tokens.exists() else None
            origin, name = self._origin(), to.resolve().name.removesuffix(".gguf")
            is_the_result = run is not None and run.is_its_result(find_weights(self._name))
            job = ExportJob(
                self._target,
                Metadata(self._target.base, self._chat, chats),
                to,
                chosen,
                origin,
                self._as_trained["system"],
                agreement.prompts_for(self._chat, chats, tokens),
                Card(
                    output[5:] if output.startswith("hf://") else name,
                    kind,
                    origin,
                    run,
                    is_the_result,
                    chats,
                ),
            )
            WRITERS[kind](job)
        return output if "://" in output else to

    def _measure(
        self, data: Data, options: DataOptions, map_record: MapRecord | None
    ) -> Evaluation:
        sources = require_sources(data, options, map_record)
        preprocessor = encoding(self._target, self._chat, options, sources)
        store = validation.checked(prepare(sources, preprocessor), options)
        if not all(source.prepared for source in sources):
            validation.require_columns(store, options)
        examples = Subset.whole(store)
        log.info(f"Evaluating on {self._loaded.compute}.")
        with self._loaded.for_evaluation(examples.longest, examples.tokens) as (forward, packer):
            packer = replace(packer, longest=preprocessor.max_length)
            return Evaluation(
                **asdict(measure_loss(forward, packer, examples, self._chat.tokenizer))
            )

    def _tuned_from(self) -> tuple[str, str | None] | None:
        base, run = self._target.base, self._run
        if self._target.adapter:
            return base.name, base.repository.commit
        if run:
            return (run.model, run.revision) if run.model and not run.from_scratch else None
        origin = destination.origin_of(base.repository.folder)
        return (origin.name, origin.revision) if origin else None

    def _origin(self) -> Origin | None:
        """The base model that an export credits: this one itself, if tunesmith did not train it."""
        own = self._target.base.repository
        if not (start := self._tuned_from()):
            is_new = self._run or (own.folder / destination.RECORD).exists()
            return None if is_new else Origin(own.name, own.commit, licence_of(own))
        try:
            return Origin(*start, licence_of(find_repository(*start)))
        except ModelError:
            return Origin(*start, licence_of(own))

    def _base(self) -> Target | None:
        """The base model, at the revision that this one was tuned from."""
        try:
            return find_target(*start) if (start := self._tuned_from()) else None
        except ModelError as error:
            log.warning(f"The base model is not scored. {error.problem}")
            return None

    @cached_property
    def _chat(self) -> ChatFormat:
        return chat_format(self._target)

    @cached_property
    def _loaded(self) -> LoadedModel:
        return LoadedModel(self._target, self._options)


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


def _score(
    tasks: "Tasks", name: str, target: Target, chat: ChatFormat, loaded: LoadedModel
) -> Scores:
    log.info(f"Scoring {name} on {loaded.compute}.")
    return tasks.run(loaded, chat, target.base.context)


def _conversation(prompt: Prompt, system: str | None, tools: object) -> Conversation:
    given = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else list(prompt)
    try:
        turns = messages.link_replies(messages.read_turns(as_json(given), "prompt"))
        if system and not any(turn.role == "system" for turn in turns):
            turns.insert(0, Message("system", system))
        return Conversation(tuple(turns), read_tools(as_json(tools), "tools"))
    except (BrokenRowError, LimitError) as error:
        raise DataError(
            f"The prompt cannot be used: {error}.",
            "Give text, or a list of messages that each have `role` and `content`.",
        ) from None
