"""Model and Run, which `load` and `train` return."""

import logging
import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, Unpack, overload

from tunesmith import storage
from tunesmith.evaluation import selection as measuring
from tunesmith.api.arguments import model_name, split_callables
from tunesmith.config import (
    METRICS,
    DeviceOptions,
    ExportOptions,
    MeasureOptions,
    ReplyOptions,
    RowOptions,
)
from tunesmith.config.keywords import (
    DeviceKeywords,
    ExportKeywords,
    MeasureKeywords,
    ReplyKeywords,
    RowKeywords,
)
from tunesmith.data.batching.ordering import Subset
from tunesmith.data.chat.chat_format import ChatFormat
from tunesmith.data.formats.content import Conversation
from tunesmith.data.prompting import Prompting
from tunesmith.data.sources.find import Data, PathLike, Source, require_sources
from tunesmith.data.sources.objects import MapRecord
from tunesmith.data.store import TokenStore
from tunesmith.errors import ConfigError
from tunesmith.evaluation import recall, user_metric
from tunesmith.evaluation.harness import Scores, load_tasks
from tunesmith.evaluation.metrics import Metric
from tunesmith.evaluation.result import Evaluation
from tunesmith.evaluation.rewards import RewardFunction
from tunesmith.exporters import agreement, uploading
from tunesmith.exporters.job import ExportJob
from tunesmith.exporters.metadata import Metadata
from tunesmith.exporters.origin import base_of, origin_of, verdict_of
from tunesmith.exporters.writers import WRITERS
from tunesmith.inference import batched, generate, prompts
from tunesmith.inference.generate import OnText, Reply, ReplyStream, Request
from tunesmith.inference.loaded import LoadedModel
from tunesmith.models.targets import Target, find_target
from tunesmith.prediction import labels
from tunesmith.prediction.job import Predictions, PredictJob
from tunesmith.prediction.rows import PromptRows
from tunesmith.reports import chatting, notebook, terminal
from tunesmith.reports.card import Card
from tunesmith.runs.folder import (
    RunFolder,
    fetch_target,
    find_weights,
    require_finished,
    run_around,
)
from tunesmith.runs.summary import Summary
from tunesmith.setup import continuation, prompting, task
from tunesmith.setup.preprocessing import chat_format
from tunesmith.setup.resolve import starting_model
from tunesmith.setup.run_data import tokens_to_score

if TYPE_CHECKING:
    from tunesmith.evaluation.harness.tasks import Tasks

log = logging.getLogger(__name__)

Prompt = str | Sequence[Mapping[str, Any]]
Tools = Sequence[Mapping[str, Any]]


class Model:
    """A run, a checkpoint, an adapter or a model. Its weights load when they are first needed."""

    @terminal.showing()
    def __init__(self, target: PathLike, **options: Unpack[DeviceKeywords]) -> None:
        self._options = DeviceOptions.parse(options)
        self._name = fetch_target(model_name(target))
        self._target: Target = find_target(find_weights(self._name))
        self._run = run.read_settings() if (run := run_around(self._name)) else None
        self._precision = self._run.parallel.precision if self._run else None
        self._has_remarked = False

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self._name!r})"

    def __fspath__(self) -> str:
        """Lets it stand as MODEL or TARGET in any of the functions."""
        return self._name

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
        self,
        prompt: Sequence[Prompt],
        *,
        tools: Tools = (),
        **options: Unpack[ReplyKeywords],
    ) -> list[Reply]: ...
    @terminal.showing()
    def generate(
        self,
        prompt: Any,
        *,
        tools: Tools = (),
        images: object = (),
        on_text: OnText | None = None,
        **options: Unpack[ReplyKeywords],
    ) -> Reply | list[Reply]:
        """Reply to a question or to a list of messages, greedily unless `temperature` is set.

        A list of such prompts is answered in batches, and gives a list. A model with no chat
        template continues a text prompt instead. `images` go with one prompt: each is a path, a
        data URL, a file's bytes or one of Pillow's images. A message may have image parts too.
        A chat with no system prompt or `tools` gets those that the run's rows shared. With
        `system=""` or `tools=[]` it gets none.
        """
        chosen, chat = ReplyOptions.parse(options), self._chat
        trained = self._prompting.with_system(chosen.system)
        chosen = chosen.model_copy(update={"system": trained.system})

        def request(one: Prompt, options: ReplyOptions) -> Request:
            if isinstance(one, str) and not images and prompts.continues_text(chat, options):
                return Request.of(chat, str(one), options, self._target.base.context)
            asked = prompts.conversation(one, trained, None if tools == () else tools, images)
            self._remark_on_system(trained, asked)
            asked = prompts.with_pictures(asked, chat, Path(), options.fetch_images)
            return Request.of(chat, asked, options, self._target.base.context)

        if not isinstance(prompt, str | Mapping) and prompts.are_prompts(prompt := list(prompt)):
            if on_text:
                raise ConfigError("on_text follows one reply.", "Give one prompt, or leave it out.")
            if images:
                raise ConfigError("images go with one prompt.", "Give each prompt image parts.")
            requests = [request(p, prompts.for_row(chosen, n)) for n, p in enumerate(prompt)]
            return batched.write_all(self._loaded, chat.tokenizer, requests)
        if (asked := request(prompt, chosen)).images:  # which only the fast path takes
            ((_, reply),) = batched.as_finished(
                self._loaded, chat.tokenizer, [asked], on_text=on_text
            )
            return reply
        with self._loaded.for_generation(len(asked.ids), asked.options.max_new_tokens) as model:
            text = ReplyStream(asked, chat.tokenizer, on_text)
            return generate.write(model, self._loaded.compute, text)

    @terminal.showing()
    def predict(self, data: Data, output: PathLike, **options: Unpack[RowKeywords]) -> Predictions:
        """Write the rows of `data` to the file `output`, each with the reply as its `prediction`.

        If it is stopped, the same call goes on from there.
        """
        require_finished(self._name)
        chosen = RowOptions.parse(options)
        trained = self._prompting.with_system(chosen.system)
        chosen = chosen.model_copy(update={"system": trained.system})
        choices = labels.choices_for(chosen, self._chat, run_around(self._name))
        rows = PromptRows(data, chosen, trained, self._chat.processor is not None)
        job = PredictJob(self._target, self._chat, rows, chosen, choices)
        return job.run(lambda: self._loaded, storage.local_path(output))

    @terminal.showing()
    def chat(self, **options: Unpack[ReplyKeywords]) -> chatting.Turns:
        """Talk on standard input and output, with `generate`'s options. Returns the turns."""
        is_raw = ReplyOptions.parse(options).raw or self._chat.is_plain
        if is_raw:
            log.warning("With no chat template, the model continues each line as plain text.")
        with self._loaded.for_generation(1, 1):
            pass  # loads the weights before the first prompt, not after it
        return chatting.converse(
            lambda turns, on_text: self.generate(
                turns[-1]["content"] if is_raw and "images" not in turns[-1] else turns,
                on_text=on_text,
                **options,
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
        """Measure the loss and the task's own metric on `data`, recall, and benchmark tasks.

        The model that this one was tuned from is scored on the benchmark tasks too.
        """
        given, callables = split_callables(options)
        function, rewards = callables.metric, callables.rewards
        chosen = MeasureOptions.parse(given)
        trained = self._prompting.with_system(chosen.system)
        if data is None and not (chosen.tasks or chosen.questions):
            raise ConfigError(
                "There is nothing to evaluate on.", "Give --data, --questions or --tasks."
            )
        tasks, context = load_tasks(chosen), self._target.base.context
        as_trained = chosen.model_copy(update={"system": trained.system})
        asked = recall.from_files("question", chosen.questions, self._chat, as_trained, context)
        own_metric, result = user_metric.open_function(function or chosen.metric), Evaluation()
        if data is not None:
            sources = require_sources(data, chosen, map_record)
            result = self._measure(sources, chosen, own_metric, rewards)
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
            self._loaded.unload()  # both need not fit at once
            scores = _score(tasks, base.base.name, base, chat_format(base), self._load(base))
            result = replace(result, base=base.base.name, base_tasks=scores)
        return result

    @terminal.showing()
    def export(self, output: PathLike, **options: Unpack[ExportKeywords]) -> Path | str:
        """Write a model for transformers, an adapter for PEFT, or a GGUF file for llama.cpp.

        Returns the path, or the URL if `output` is one.
        """
        require_finished(self._name)
        chosen, output = ExportOptions.parse(options), os.fspath(output)
        kind = chosen.to or ("gguf" if output.lower().endswith(".gguf") else "hf")
        if chosen.quantize and kind != "gguf":
            raise ConfigError("Only GGUF files are quantised.", "Add --to gguf.")
        trained = self._prompting.with_system(chosen.system)
        trained.remark_on_system(self._name)
        if chosen.system:  # which the template may refuse
            generate.prompt_ids(self._chat, prompts.conversation("?", trained), None)
        run, chats = run_around(self._name), bool(chosen.system) or not self._chat.is_plain
        verdict = verdict_of(self._target, run)
        with (
            storage.explained(output, "then export again"),
            uploading.placed(output, kind, chosen, verdict, trained) as to,
        ):
            tokens = TokenStore(run.train_tokens) if run and run.train_tokens.exists() else None
            origin, name = origin_of(self._target, run), to.resolve().name.removesuffix(".gguf")
            weights = Path(find_weights(self._name)).expanduser().resolve()
            is_the_result = run is not None and run.is_named(str(weights.parent))
            job = ExportJob(
                self._target,
                Metadata(self._target.base, self._chat, chats, trained),
                to,
                chosen,
                origin,
                agreement.prompts_for(self._chat, chats, tokens),
                agreement.contexts_with_images(tokens),
                Card(
                    output[5:] if output.startswith("hf://") else name,
                    kind,
                    origin,
                    run,
                    is_the_result,
                    chats,
                    bool(tokens and len(tokens.pictures)),
                    verdict=verdict,
                ),
                verdict,
            )
            WRITERS[kind](job)
        return output if "://" in output else to

    def _measure(
        self,
        sources: list[Source],
        options: MeasureOptions,
        own_metric: Metric | None,
        rewards: Sequence[RewardFunction],
    ) -> Evaluation:
        options = measuring.with_the_runs_reward(options, None if own_metric else self._run)
        store, chat = self._tokens(sources, options, self._prompting)
        examples, context = Subset.whole(store), self._target.base.context
        metric = own_metric or self._metric(options, examples, chat)
        log.info(f"Evaluating on {self._loaded.compute}.")
        how = measuring.Measuring(options, rewards, options.samples if metric else 0)
        reference = None if measuring.has_answers_alone(examples) else self._reference()
        return Evaluation.of(how.of(self._loaded, chat, examples, context, reference), metric)

    def _reference(self) -> LoadedModel | None:
        """The model that this one's preferences are relative to, if DPO or KTO trained it."""
        run = run_around(self._name)
        if not (run and self._run and self._run.objective.name in ("dpo", "kto")):
            return None
        self._loaded.unload()  # both need not fit at once
        return self._load(starting_model(run, self._run))

    def _tokens(
        self,
        sources: list[Source],
        options: MeasureOptions,
        trained: Prompting,
        quiet: bool = False,
    ) -> tuple[TokenStore, ChatFormat]:
        """Data to score this model on, whose rows become prompts as those of `trained` did."""
        if any(getattr(options, name) for name in prompting.COLUMN_OPTIONS):
            trained = replace(trained, columns=None)
        reading = continuation.as_trained(options, self._target, sources, trained)
        return tokens_to_score(self._target, sources, reading, quiet, trained)

    def _remark_on_system(self, trained: Prompting, asked: Conversation) -> None:
        if asked.messages[0].role != "system" and not self._has_remarked:
            self._has_remarked = True
            trained.remark_on_system(self._name)

    def _metric(self, options: MeasureOptions, examples: Subset, chat: ChatFormat) -> Metric | None:
        """The built-in metric that is asked for, or else the data's. None stands for the loss.

        A few test rows may not show that their answers are labels, so a run's metric holds for
        data in the format that it was trained on. A run's own Python file is never run unasked.
        """
        name, run = options.metric, run_around(self._name)
        if not measuring.has_answers_alone(examples):
            return None
        if (
            not name
            and run
            and self._run
            and self._run.evaluation.metric in set(METRICS) - {"loss"}
        ):
            is_kept = run.train_tokens.exists()
            is_alike = is_kept and examples.store.shapes == TokenStore(run.train_tokens).shapes
            name = self._run.evaluation.metric if is_alike else None
        name = name or task.default_metric(examples.store, chat)
        return None if name == "loss" else user_metric.built_in(name, lambda: chat)

    def _base(self) -> Target | None:
        """The base model, as it was when this one was tuned from it."""
        return base_of(self._target, run_around(self._name))

    @cached_property
    def _chat(self) -> ChatFormat:
        return self._prompting.dated(chat_format(self._target))

    @cached_property
    def _prompting(self) -> Prompting:
        return prompting.of_target(self._target)

    @cached_property
    def _loaded(self) -> LoadedModel:
        return self._load(self._target)

    def _load(self, target: Target) -> LoadedModel:
        """This model or its base, to be run in the precision that the verdict was given in."""
        return LoadedModel(target, self._options, self._precision)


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
        return notebook.framed(self._report)


def _score(
    tasks: "Tasks", name: str, target: Target, chat: ChatFormat, loaded: LoadedModel
) -> Scores:
    log.info(f"Scoring {name} on {loaded.compute}.")
    return tasks.run(loaded, chat, target.base.context)
