"""What the user is told at the start of a run, before the weights load."""

import logging
from collections.abc import Iterator

import numpy as np

from tunesmith import progress
from tunesmith.data.batching.blocks import Blocks
from tunesmith.data.batching.ordering import Subset
from tunesmith.data.tally import count
from tunesmith.models.forward.base import PlainForward
from tunesmith.models.forward.packed import PackedForward
from tunesmith.setup.run_spec import RunSpec
from tunesmith.storage import format_bytes

log = logging.getLogger(__name__)


def announce(spec: RunSpec) -> None:
    """Log what will be trained, on how much data, and in how much memory and time."""
    settings, plan, batches = spec.settings, spec.plan, spec.batches
    noun = "block" if settings.model.from_scratch else settings.traits.rows.value
    amount = "a stream" if settings.data.stream else count(len(batches.examples), noun)
    lines = [
        f"Training {plan.trainable_parameters:,} weights ({_method(spec)}) on "
        f"{settings.parallel.device}, in {settings.parallel.precision} precision.",
        f"Data: {amount} to train on, with {len(spec.held_out) or 'none'} held out for evaluation.",
        f"Steps: {batches.steps:,}, with a batch size of {batches.batch_size:,} and a peak "
        f"learning rate of {settings.optimizer.learning_rate:g}.",
        f"Estimate: about {progress.rough(plan.seconds or 0)}, and "
        f"{format_bytes(plan.peak_memory_bytes)} of the {format_bytes(plan.budget_bytes)} of "
        f"memory available, with {plan.describe_levers()}.",
    ]
    log.info("\n".join([*lines, *_notes(spec), *plan.suggestions]))


def _method(spec: RunSpec) -> str:
    model, traits = spec.settings.model, spec.settings.traits
    if model.method == "lora":
        method = "DoRA" if spec.settings.lora.dora else "LoRA"
    else:
        method = "from scratch" if model.from_scratch else "full fine-tuning"
    if model.quantize:
        method += f" on {model.quantize} weights"
    return method if traits.is_default else f"{method}, {traits.title}"


def _notes(spec: RunSpec) -> Iterator[str]:
    """Whatever else is particular to this run."""
    settings, objective, prompting = spec.settings, spec.settings.objective, spec.prompting
    if spec.forward.kind is PlainForward:
        yield "The model runs on transformers' own code, one example at a time, which is slower."
    if spec.forward.kind is PackedForward and spec.job.backend.has_own_memory:
        yield f"Kernels: {spec.forward.fusion}."
    if settings.traits.samples:
        yield (
            f"Each prompt gets {objective.generations} replies of at most "
            f"{objective.max_new_tokens:,} tokens. The time is for replies of that length."
        )
    if objective.preserve:
        yield "Each step also holds the model to its original chat. --preserve 0 turns that off."
    if settings.model.initial_adapter:
        yield f"The adapter starts as {settings.model.initial_adapter}."
    if spec.is_a_chat_model and spec.chat.is_plain:
        yield "The model has no chat template. It gets a plain one, saved with the result."
    for part, shared in (("system prompt", prompting.system), ("list of tools", prompting.tools)):
        if shared:
            yield f"The rows share a {part}. The result adds it to any chat that has none."
    if prompting.systems_differ:
        yield (
            "The rows have different system prompts, so the result adds none. Send the one that "
            "suits each prompt."
        )
    if settings.data.weights:
        examples = spec.batches.examples
        yield from _describe_mix(examples.source if isinstance(examples, Blocks) else examples)


def _describe_mix(examples: Subset) -> Iterator[str]:
    """Each DATA's share of an epoch, and how often its examples repeat."""
    reports, numbers = examples.store.files, examples.numbers
    parts = np.array([report.part for report in reports])[examples.store.column("file")[numbers]]
    for part in np.unique(parts):
        name = next(report.name for report in reports if report.part == part)
        own = numbers[parts == part]
        share, repeats = len(own) / len(numbers), len(own) / len(np.unique(own))
        yield f"{name}: {share:.0%} of an epoch, with each example {repeats:.3g} times."
