"""An export's model card. It counts the data, and never shows or names it."""

import re
import shlex
import textwrap
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import yaml

from tunesmith.config import Settings
from tunesmith.data.tally import count
from tunesmith.evaluation.metrics import TITLES
from tunesmith.exporters.agreement import Agreement
from tunesmith.exporters.destination import CARD_MARK, Staging
from tunesmith.exporters.job import ExportJob, Origin
from tunesmith.models.sources import LOCAL
from tunesmith.reports.outcome import changes
from tunesmith.reports.terminal import printable

_LIBRARIES = {"hf": "transformers", "adapter": "peft", "gguf": "gguf"}
_LIBRARIES |= dict.fromkeys(("mlx", "mlx-adapter"), "mlx")
_VERDICTS = {
    "learned": "It does better than the model that it began from.",
    "unproven": "It was not shown to do better than the model that it began from.",
}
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
# mlx-lm would take the tokenizer from the base, which lacks the run's template and stop tokens.
_MLX_ADAPTER_USAGE = """\
import json
from pathlib import Path

import mlx_lm

folder = Path({name})  # mlx-lm does not download an adapter
config = json.loads((folder / "adapter_config.json").read_text())
base, revision = config["base_model_name_or_path"], config["revision"]
model, _ = mlx_lm.load(base, revision=revision, adapter_path=folder)
tokenizer = mlx_lm.utils.load_tokenizer(folder, eos_token_ids={stops})
prompt = {prompt}
print(mlx_lm.generate(model, tokenizer, prompt))"""
_IN_NF4 = """,
    quantization_config=transformers.BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type="nf4"
    )"""
_ABOUT_AN_IMAGE = """\
[{"role": "user", "content": [
    {"type": "image", "path": "image.png"}, {"type": "text", "text": "Hello"}
]}]"""


def write_card(
    job: ExportJob, staging: Staging, checks: Sequence[Agreement], engines: Sequence[str]
) -> None:
    """Write the card, with the results of the export's `checks` and the advice on `engines`."""
    name = job.output.removeprefix("hf://") if job.output.startswith("hf://") else job.name
    is_mlx = job.kind.startswith("mlx")
    task = "image-text-to-text" if job.has_images and not is_mlx else "text-generation"
    front = {"library_name": _LIBRARIES[job.kind], "tags": ["tunesmith"], "pipeline_tag": task}
    if job.origin and not _is_local(job.origin):
        front["base_model"] = job.origin.name
    if job.origin and job.origin.licence:
        front["license"] = job.origin.licence
    head = f"---\n{yaml.safe_dump(front)}---\n{CARD_MARK}"
    parts = [head, f"# {_plain(name)}", _plain(_base(job))]
    sections = {
        "Training": list(_training(job, job.settings)) if job.settings else [],
        "Results": [*_results(job), *map(str, checks)],
        "Engines": engines,
    }
    for title, lines in sections.items():
        if lines:
            parts += [f"## {title}", "\n".join(f"- {_plain(line)}" for line in lines)]
    if job.kind == "gguf":
        code = _commands(job, staging)
    else:
        code = _mlx(job, name) if is_mlx else _python(job, name, task)
    parts += ["## Running it", textwrap.indent(code, "    ")]
    staging.card.write_bytes(("\n\n".join(parts) + "\n").encode())


def _base(job: ExportJob) -> str:
    if job.origin is None:
        return "Trained from scratch." if job.run else "Exported as it was."
    name, revision, licence = job.origin
    whose = f"whose licence is {licence or 'not named in its card'}."
    if not _is_local(job.origin):
        return f"Based on {name} ({revision}), {whose}"
    # A folder's place on somebody's disk is not for publishing, and its contents may change.
    as_it_was = f" That is a folder, as it was at the revision {revision}." if revision else ""
    return f"Based on {Path(name).name}, {whose}{as_it_was}"


def _training(job: ExportJob, settings: Settings) -> Iterator[str]:
    model, lora, traits = settings.model, settings.lora, settings.traits
    method = "All weights"
    if model.method == "lora":
        method = f"{'DoRA' if lora.dora else 'LoRA'} of rank {lora.rank} and alpha {lora.alpha:g}"
    objective = "" if traits.is_default else f", by {traits.title}"
    weights = f", on {model.quantize} weights" if model.quantize else ""
    yield f"{method}{objective}{weights}, in {settings.parallel.precision}."
    if model.initial_adapter:
        yield "It began from an adapter that had been trained before."
    batch, rate = settings.optimizer.batch_size, settings.optimizer.learning_rate
    yield f"Batches of {batch}, and a peak learning rate of {rate:g}."
    if job.summary:
        yield f"{count(job.summary.steps, 'step')}, on {job.summary.tokens:,} tokens."
    if settings.data.stream:
        yield "Data: a stream."
    elif job.tokens is not None:
        total = job.tokens.total
        rows = count(total.examples, traits.rows.value)
        if traits.learns_text:
            rows = f"{count(total.chats, 'chat')} and {count(total.used - total.chats, 'document')}"
        trained = f", of which {total.trained_tokens:,} are trained" if total.trained_tokens else ""
        yield f"Data: {rows}, with {total.tokens:,} tokens{trained}."


def _results(job: ExportJob) -> Iterator[str]:
    """The verdict and the figures, but no figure that is named after the user's data or code."""
    if job.is_checkpoint:
        of_the_run = f" The verdict on its run is: {job.verdict}." if job.verdict else ""
        yield f"This is a checkpoint, which was not judged.{of_the_run}"
    elif job.verdict:
        yield f"Verdict: {job.verdict}. {_VERDICTS.get(job.verdict, 'The training failed.')}"
    if job.settings and (summary := job.summary):
        evaluation = job.settings.evaluation
        has_own_tasks = evaluation.task_folder or any("=" in one for one in evaluation.tasks or ())
        private = ("eval_loss/", "tasks/") if has_own_tasks else ("eval_loss/",)
        metrics = {k: v for k, v in summary.metrics.items() if k in {*TITLES, "reward"}}
        before = {k: v for k, v in summary.scores_before.items() if not k.startswith(private)}
        public = replace(summary, metrics=metrics, scores_before=before, eval_losses={})
        yield from (str(change).replace("->", "to") for change in changes(public))


def _commands(job: ExportJob, staging: Staging) -> str:
    program = "llama-cli" if job.metadata.chats else "llama-completion -p Once"
    create = f"ollama create my-model -f {shlex.quote(staging.modelfile.name)}"
    run = "ollama run my-model"
    if job.projector:
        program += f" --mmproj {shlex.quote(staging.projector.name)}"
        run += "  # text only"
    return f"{program} -m {shlex.quote(staging.gguf.name)}\n{create}\n{run}"


def _python(job: ExportJob, name: str, task: str) -> str:
    prompt = '[{"role": "user", "content": "Hello"}]' if job.metadata.chats else '"Once"'
    reader = "tokenizer=tokenizer"
    if job.has_images:
        prompt, reader = f"text={_ABOUT_AN_IMAGE}", "processor=folder"
    rounding = _IN_NF4 if job.settings and job.settings.model.quantize == "nf4" else ""
    code = _ADAPTER_USAGE if job.kind == "adapter" else _MODEL_USAGE
    return code.format(name=repr(name), task=task, prompt=prompt, reader=reader, rounding=rounding)


def _mlx(job: ExportJob, name: str) -> str:
    if job.kind == "mlx":
        text = "Hello" if job.metadata.chats else "Once"
        return f"mlx_lm.generate --model {shlex.quote(name)} --prompt {text}"
    chat = '[{"role": "user", "content": "Hello"}], add_generation_prompt=True'
    prompt = f"tokenizer.apply_chat_template({chat})" if job.metadata.chats else '"Once"'
    return _MLX_ADAPTER_USAGE.format(name=repr(name), stops=job.metadata.stop_ids, prompt=prompt)


def _is_local(origin: Origin) -> bool:
    return Path(origin.name).is_absolute() or (origin.revision or "").startswith(LOCAL)


def _plain(text: str) -> str:
    """Text on one line, escaped so that neither Markdown nor a terminal interprets it."""
    line = printable(" ".join(text.split())).encode(errors="backslashreplace").decode()
    return re.sub(r"([\\`*<>\[\]&~]|(?<!\w)_)", r"\\\1", line)
