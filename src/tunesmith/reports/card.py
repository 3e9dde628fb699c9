"""An export's model card. It counts the data, and never shows or names it."""

import re
import shlex
import textwrap
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import yaml

from tunesmith.data import validation
from tunesmith.data.store import TokenStore
from tunesmith.data.tally import count
from tunesmith.evaluation.metrics import TITLES
from tunesmith.exporters.agreement import Agreement
from tunesmith.exporters.destination import CARD_MARK
from tunesmith.exporters.job import Origin
from tunesmith.models.sources import LOCAL
from tunesmith.reports.outcome import changes
from tunesmith.reports.terminal import printable
from tunesmith.runs.folder import RunFolder
from tunesmith.setup.objective import EXAMPLE_NOUNS, NAMES

_LIBRARIES = {"hf": "transformers", "adapter": "peft", "gguf": "gguf"}
_VERDICTS = {
    "learned": "It does better than the model that it began from.",
    "unproven": "It was not shown to do better than the model that it began from.",
}
_GGUF_ENGINES = (
    "llama.cpp and Ollama load it, as shown below. The file is the language model alone, with no "
    "encoder and no layers for multi-token prediction."
)
_MODEL_USAGE = """\
import transformers

folder = {name}
tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(folder)
print(transformers.pipeline("{task}", folder, {reader})({prompt}))"""
# A pipeline alone would not grow the embeddings, and may pick a class that the adapter is not for.
_ADAPTER_USAGE = """\
import peft
import transformers

folder = {name}
config = peft.PeftConfig.from_pretrained(folder)
base, revision = config.base_model_name_or_path, config.revision
shipped_class = transformers.AutoConfig.from_pretrained(base, revision=revision).architectures[0]
model = getattr(transformers, shipped_class).from_pretrained(base, revision=revision{rounding})
tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
if len(tokenizer) > model.get_input_embeddings().num_embeddings:
    model.resize_token_embeddings(len(tokenizer))
model = peft.PeftModel.from_pretrained(model, folder)
print(transformers.pipeline("{task}", model, {reader})({prompt}))"""
_IN_NF4 = """,
    quantization_config=transformers.BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type="nf4"
    )"""
_ABOUT_AN_IMAGE = """\
[{"role": "user", "content": [
    {"type": "image", "path": "image.png"}, {"type": "text", "text": "Hello"}
]}]"""


@dataclass(frozen=True, slots=True)
class Card:
    """A model card, rendered as Markdown once the export's files and checks are known."""

    name: str
    kind: str  # of export
    origin: Origin | None
    run: RunFolder | None
    is_the_result: bool  # rather than a checkpoint, for which the run's figures do not hold
    chats: bool
    has_images: bool  # among its training data
    verdict: str | None  # of its run

    def __call__(
        self, files: Sequence[str], checks: Sequence[Agreement], engines: Sequence[str] = ()
    ) -> str:
        front: dict[str, object] = {"library_name": _LIBRARIES[self.kind], "tags": ["tunesmith"]}
        front["pipeline_tag"] = self._task
        if self.origin and not _is_local(self.origin):
            front["base_model"] = self.origin.name
        if self.origin and self.origin.licence:
            front["license"] = self.origin.licence
        sections = {
            "Training": list(self._training()),
            "Results": [*self._results(), *map(str, checks)],
            "Engines": [_GGUF_ENGINES] if self.kind == "gguf" else engines,
        }
        parts = [
            f"---\n{yaml.safe_dump(front)}---\n{CARD_MARK}",
            f"# {_plain(self.name)}",
            self._base(),
        ]
        for title, lines in sections.items():
            parts += [f"## {title}", "\n".join(f"- {_plain(x)}" for x in lines)] if lines else []
        return "\n\n".join([*parts, "## Running it", self._usage(files)]) + "\n"

    @property
    def _task(self) -> str:
        return "image-text-to-text" if self.has_images else "text-generation"

    def _base(self) -> str:
        if self.origin is None:
            return "Trained from scratch." if self.run else "Exported as it was."
        name, revision = self.origin.name, self.origin.revision
        licence = f"is {self.origin.licence}" if self.origin.licence else "is not named in its card"
        if not _is_local(self.origin):
            return _plain(f"Based on {name} ({revision}), whose licence {licence}.")
        # A folder's place on somebody's disk is not for publishing, and its contents may change.
        as_it_was = f" That is a folder, as it was at the revision {revision}." if revision else ""
        return _plain(f"Based on {Path(name).name}, whose licence {licence}.{as_it_was}")

    def _training(self) -> Iterator[str]:
        if self.run is None:
            return
        s = self.run.read_settings()
        adapter = (
            f"{'DoRA' if s.lora.dora else 'LoRA'} of rank {s.lora.rank} and alpha {s.lora.alpha:g}"
        )
        method = adapter if s.model.method == "lora" else "All weights"
        method += f", by {NAMES[s.objective.name]}" if s.objective.name != "sft" else ""
        yield (
            method
            + (f", on {s.model.quantize} weights" if s.model.quantize else "")
            + f", in {s.parallel.precision}."
        )
        if s.model.initial_adapter:
            yield "It began from an adapter that had been trained before."
        batch, rate = s.optimizer.batch_size, s.optimizer.learning_rate
        yield f"Batches of {batch}, and a peak learning rate of {rate:g}."
        if summary := self.is_the_result and self.run.read_summary():
            yield f"{count(summary.steps, 'step')}, on {summary.tokens:,} tokens."
        if s.data.stream:
            yield "Data: a stream."
        elif self.run.train_tokens.exists():
            total = validation.total_of(TokenStore(self.run.train_tokens))
            rows = f"{count(total.chats, 'chat')} and "
            rows += count(total.used - total.chats, "document")
            if s.objective.name in EXAMPLE_NOUNS:
                rows = count(total.examples, EXAMPLE_NOUNS[s.objective.name])
            trained = f", of which {total.trained_tokens:,} are trained" * bool(
                total.trained_tokens
            )
            yield f"Data: {rows}, with {total.tokens:,} tokens{trained}."

    def _results(self) -> Iterator[str]:
        """The verdict and the figures, but none that is named after the user's data or code."""
        if self.run and not self.is_the_result:
            of_the_run = f" The verdict on its run is: {self.verdict}." if self.verdict else ""
            yield f"This is a checkpoint, which was not judged.{of_the_run}"
            return
        if self.verdict:
            yield f"Verdict: {self.verdict}. {_VERDICTS.get(self.verdict, 'The training failed.')}"
        if not (self.run and (summary := self.run.read_summary())):
            return
        settings = self.run.read_settings()
        has_own_tasks = settings.evaluation.task_folder or any(
            "=" in task for task in settings.evaluation.tasks or ()
        )
        private = ("eval_loss/", "tasks/") if has_own_tasks else ("eval_loss/",)
        public = replace(
            summary,
            metrics={k: v for k, v in summary.metrics.items() if k in {*TITLES, "reward"}},
            scores_before={
                k: v for k, v in summary.scores_before.items() if not k.startswith(private)
            },
            eval_losses={},
        )
        yield from (str(change).replace("->", "to") for change in changes(public))

    def _usage(self, files: Sequence[str]) -> str:
        if self.kind == "gguf":
            file, modelfile, *projector = map(shlex.quote, files)
            program = "llama-cli" if self.chats else "llama-completion -p Once"
            program += "".join(f" --mmproj {one}" for one in projector)
            remark = "  # text only" * bool(projector)
            lines = [f"{program} -m {file}", f"ollama create my-model -f {modelfile}"]
            return "\n".join(f"    {line}" for line in [*lines, f"ollama run my-model{remark}"])
        prompt = '[{"role": "user", "content": "Hello"}]' if self.chats else '"Once"'
        code = _ADAPTER_USAGE if self.kind == "adapter" else _MODEL_USAGE
        reader = "tokenizer=tokenizer"
        if self.has_images:
            prompt, reader = f"text={_ABOUT_AN_IMAGE}", "processor=folder"
        rounding = _IN_NF4 if self.run and self.run.read_settings().model.quantize == "nf4" else ""
        code = code.format(
            name=repr(self.name), task=self._task, prompt=prompt, reader=reader, rounding=rounding
        )
        return textwrap.indent(code, "    ")


def _is_local(origin: Origin) -> bool:
    return Path(origin.name).is_absolute() or (origin.revision or "").startswith(LOCAL)


def _plain(text: str) -> str:
    """Text on one line, escaped so that neither Markdown nor a terminal interprets it."""
    line = printable(" ".join(text.split())).encode(errors="backslashreplace").decode()
    return re.sub(r"([\\`*<>\[\]&~]|(?<!\w)_)", r"\\\1", line)
