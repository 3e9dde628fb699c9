"""An export's model card. It counts the data, and never shows or names it."""

import re
import shlex
import textwrap
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import yaml

from tunesmith.data import validation
from tunesmith.data.store import TokenStore
from tunesmith.errors import ModelError
from tunesmith.export.agreement import Agreement
from tunesmith.export.destination import CARD_MARK
from tunesmith.export.job import Origin
from tunesmith.models.sources import Repository
from tunesmith.reports.outcome import changes
from tunesmith.reports.terminal import printable
from tunesmith.runs.folder import RunFolder
from tunesmith.setup.objective import EXAMPLE_NOUNS, NAMES

_FRONT_MATTER = re.compile(r"\A\s*---\n(.*?\n)---", re.DOTALL)
_LICENCE = re.compile(r"^license:\s*(?:-\s*)?[\"']?([\w.+-]+)", re.MULTILINE)
_SHELL_ESCAPES = {"\\": r"\\", "'": r"\'", "\n": r"\n", "\r": r"\r", "\t": r"\t"}
_LIBRARIES = {"hf": "transformers", "adapter": "peft", "gguf": "gguf"}
_MODEL_USAGE = """\
from transformers import pipeline

print(pipeline("{task}", {name})({prompt}))"""
# A pipeline alone would not grow the embeddings, and may pick a class that the adapter is not for.
_ADAPTER_USAGE = """\
import peft
import transformers

adapter = {name}
config = peft.PeftConfig.from_pretrained(adapter)
base, revision = config.base_model_name_or_path, config.revision
shipped_class = transformers.AutoConfig.from_pretrained(base, revision=revision).architectures[0]
model = getattr(transformers, shipped_class).from_pretrained(base, revision=revision)
tokenizer = transformers.AutoTokenizer.from_pretrained(adapter)
if len(tokenizer) > model.get_input_embeddings().num_embeddings:
    model.resize_token_embeddings(len(tokenizer))
model = peft.PeftModel.from_pretrained(model, adapter)
print(transformers.pipeline("{task}", model, {reader})({prompt}))"""
_ABOUT_AN_IMAGE = """\
[{"role": "user", "content": [
    {"type": "image", "path": "image.png"}, {"type": "text", "text": "Hello"}
]}]"""


def licence_of(repository: Repository) -> str | None:
    """The licence that a model's card names, if any."""
    with suppress(ModelError, OSError):
        text = repository.fetch("README.md")[0].read_text("utf-8-sig", "replace")
        if (front := _FRONT_MATTER.match(text)) and (found := _LICENCE.search(front[1])):
            return found[1]
    return None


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

    def __call__(self, files: Sequence[str], checks: Sequence[Agreement]) -> str:
        front: dict[str, object] = {"library_name": _LIBRARIES[self.kind], "tags": ["tunesmith"]}
        front["pipeline_tag"] = self._task
        if self.origin and not Path(self.origin.name).is_absolute():
            front["base_model"] = self.origin.name
        if self.origin and self.origin.licence:
            front["license"] = self.origin.licence
        sections = {
            "Training": list(self._training()),
            "Results": [*self._results(), *map(str, checks)],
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
        path = Path(self.origin.name)  # a folder's place on somebody's disk is not for publishing
        name = path.name if path.is_absolute() else f"{self.origin.name} ({self.origin.revision})"
        licence = f"is {self.origin.licence}" if self.origin.licence else "is not named in its card"
        return _plain(f"Based on {name}, whose licence {licence}.")

    def _training(self) -> Iterator[str]:
        if self.run is None:
            return
        s = self.run.read_settings()
        adapter = f"{'DoRA' if s.dora else 'LoRA'} of rank {s.rank} and alpha {s.alpha:g}"
        method = adapter if s.method == "lora" else "All weights"
        method += f", by {NAMES[s.objective]}" if s.objective != "sft" else ""
        yield method + (f", on {s.quantize} weights" if s.quantize else "") + f", in {s.precision}."
        if s.initial_adapter:
            yield "It began from an adapter that had been trained before."
        yield f"Batches of {s.batch_size}, and a peak learning rate of {s.learning_rate:g}."
        if summary := self.is_the_result and self.run.read_summary():
            yield f"{validation.count(summary.steps, 'step')}, on {summary.tokens:,} tokens."
        if s.stream:
            yield "Data: a stream."
        elif self.run.train_tokens.exists():
            total = validation.total_of(TokenStore(self.run.train_tokens))
            rows = f"{validation.count(total.chats, 'chat')} and "
            rows += validation.count(total.used - total.chats, "document")
            if s.objective in EXAMPLE_NOUNS:
                rows = validation.count(total.examples, EXAMPLE_NOUNS[s.objective])
            trained = f", of which {total.trained_tokens:,} are trained" * bool(
                total.trained_tokens
            )
            yield f"Data: {rows}, with {total.tokens:,} tokens{trained}."

    def _results(self) -> list[str]:
        summary = self.run.read_summary() if self.run and self.is_the_result else None
        return [str(change).replace("->", "to") for change in changes(summary)] if summary else []

    def _usage(self, files: Sequence[str]) -> str:
        if self.kind == "gguf":
            file, modelfile, *projector = map(_shell_word, files)
            program = "llama-cli" if self.chats else "llama-completion -p Once"
            if self.chats and (system := self.run and self.run.read_settings().system):
                program += f" -sys {_shell_word(system)}"
            program += "".join(f" --mmproj {one}" for one in projector)
            remark = "  # text only" * bool(projector)
            lines = [f"{program} -m {file}", f"ollama create my-model -f {modelfile}"]
            return "\n".join(f"    {line}" for line in [*lines, f"ollama run my-model{remark}"])
        prompt = '[{"role": "user", "content": "Hello"}]' if self.chats else '"Once"'
        code = _ADAPTER_USAGE if self.kind == "adapter" else _MODEL_USAGE
        reader = "tokenizer=tokenizer"
        if self.has_images:
            prompt, reader = f"text={_ABOUT_AN_IMAGE}", "processor=adapter"
        code = code.format(name=repr(self.name), task=self._task, prompt=prompt, reader=reader)
        return textwrap.indent(code, "    ")


def _plain(text: str) -> str:
    """Text on one line, escaped so that neither Markdown nor a terminal interprets it."""
    line = printable(" ".join(text.split())).encode(errors="backslashreplace").decode()
    return re.sub(r"([\\`*<>\[\]&~]|(?<!\w)_)", r"\\\1", line)


def _shell_word(text: str) -> str:
    """Text quoted for a shell, on one printable line, so that it cannot leave a code block."""
    if text.isprintable():
        return shlex.quote(text)
    return "$'" + "".join(map(_shell_escaped, text)) + "'"


def _shell_escaped(character: str) -> str:
    if character in _SHELL_ESCAPES or character.isprintable():
        return _SHELL_ESCAPES.get(character, character)
    return "".join(f"\\{byte:03o}" for byte in character.encode(errors="surrogateescape"))
