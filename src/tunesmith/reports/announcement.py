"""What the user is told before the weights load."""

import logging

import numpy as np

from tunesmith import progress, storage
from tunesmith.data.batching.blocks import Blocks
from tunesmith.data.batching.ordering import Subset
from tunesmith.data.prompting import Prompting
from tunesmith.data.tally import count
from tunesmith.models.forward.packed import PackedForward
from tunesmith.setup.objective import EXAMPLE_NOUNS, NAMES
from tunesmith.setup.run_spec import RunSpec

log = logging.getLogger(__name__)

_METHODS = {"lora": "LoRA", "full": "full fine-tuning"}
_PATHS = {"tuned": "fast", "plain": "plain", "grid": "XLA"}


def announce(spec: RunSpec) -> None:
    """Log what will be trained, on how much data, and in how much memory and time."""
    settings, plan, batches = spec.settings, spec.plan, spec.batches
    examples = batches.examples
    method = "DoRA" if settings.lora.dora else _METHODS[settings.model.method]
    method = "from scratch" if settings.model.from_scratch else method
    method += f" on {settings.model.quantize} weights" if settings.model.quantize else ""
    method += f", {NAMES[settings.objective.name]}" if settings.objective.name != "sft" else ""
    noun = (
        "block"
        if settings.model.from_scratch
        else EXAMPLE_NOUNS.get(settings.objective.name, "example")
    )
    amount = count(len(examples), noun)
    lines = [
        f"Training {plan.trainable_parameters:,} weights ({method}) on the "
        f"{_PATHS[spec.forward.kind.name]} path: {settings.parallel.device}, "
        f"{settings.parallel.precision}, {settings.parallel.matmul} matmul.",
        f"{count(batches.steps, 'step')} of {batches.batch_size} from "
        f"{'a stream' if settings.data.stream else amount}, with "
        f"{len(spec.held_out) or 'none'} held out; "
        f"learning rate {settings.optimizer.learning_rate:g}.",
        f"Plan: {storage.format_bytes(plan.peak_memory_bytes)} of "
        f"{storage.format_bytes(plan.budget_bytes)}, about {progress.rough(plan.seconds or 0)}, "
        f"with {plan.describe_levers()}.",
    ]
    if spec.compute.device.type == "cuda" and spec.forward.kind is PackedForward:
        lines.insert(1, f"Kernels: {spec.forward.fusion}.")
    if settings.objective.name == "grpo":
        lines.append(
            f"Each prompt gets {settings.objective.generations} replies of at most "
            f"{settings.objective.max_new_tokens:,} tokens. The time is for replies of that length."
        )
    if settings.objective.preserve:
        lines.append("The model is held to how it chatted before. --preserve 0 turns that off.")
    if settings.model.initial_adapter:
        lines.append(f"The adapter starts as {settings.model.initial_adapter}.")
    if spec.is_a_chat_model and spec.chat.is_plain:
        lines.append("The model has no chat template. It gets a plain one, saved with the result.")
    lines += _describe_prompts(spec.prompting)
    if settings.data.weights:
        lines += _describe_mix(examples.source if isinstance(examples, Blocks) else examples)
    log.info("\n".join(lines + plan.suggestions))


def _describe_prompts(trained: Prompting) -> list[str]:
    shared = ["system prompt"] * bool(trained.system) + ["list of tools"] * bool(trained.tools)
    lines = [
        f"The rows share a {part}. The result adds it to any chat that has none." for part in shared
    ]
    if trained.systems_differ:
        lines.append(
            "The rows have different system prompts, so the result adds none. Send the one that "
            "suits each prompt."
        )
    return lines


def _describe_mix(examples: Subset) -> list[str]:
    files, numbers = examples.store.column("file"), examples.numbers
    parts = np.array([report.part for report in examples.store.files])[files[numbers]]
    names = {report.part: report.name for report in reversed(examples.store.files)}
    return [
        f"{names[part]}: {np.mean(parts == part):.0%} of an epoch, with each example "
        f"{np.sum(parts == part) / len(np.unique(numbers[parts == part])):.3g} times."
        for part in np.unique(parts)
    ]
