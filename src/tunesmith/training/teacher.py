"""Scoring the data with a teacher, under its own memory plan and before the student loads."""

import logging
import time
from collections.abc import Iterator
from dataclasses import replace
from itertools import chain, islice
from pathlib import Path

import torch

from tunesmith import progress, storage
from tunesmith.backends import memory
from tunesmith.config import DeviceOptions, Settings
from tunesmith.data.batching.ordering import Subset
from tunesmith.data.chat.chat_format import ChatFormat
from tunesmith.errors import DataError, ModelError
from tunesmith.evaluation import preferences
from tunesmith.inference.engine import LoadedModel
from tunesmith.models.sources import Target
from tunesmith.models.targets import find_target
from tunesmith.ops.outputs import TopK
from tunesmith.ops.pack import Pack
from tunesmith.ops.sequence import TokenSequence
from tunesmith.runs.folder import fetch_target, find_weights, require_finished
from tunesmith.runs.scores import TopLogits, by_key
from tunesmith.setup.preprocessing import chat_format
from tunesmith.setup.run_spec import RunSpec

log = logging.getLogger(__name__)

_IN_A_FILE = 256  # sequences


def open_teacher(name: str) -> Target:
    """A local teacher: a model, an adapter or a run."""
    require_finished(name)
    return find_target(find_weights(fetch_target(name)))


def placement_of(settings: Settings) -> DeviceOptions:
    """Where a teacher runs, which is on this machine wherever the student trains."""
    return DeviceOptions() if settings.parallel.ray else settings.placement


def score(spec: RunSpec, stored: Path | None = None) -> TopLogits | None:
    """Have the teacher score what the run will meet, into the cache, where a killed job goes on.

    Returns None if the run has no use for its logits, or has all of them in `stored`.
    """
    options, vocabulary = spec.settings.objective, spec.chat.tokenizer.size
    if not options.teacher or options.teacher_writes:
        return None
    if stored:
        own = TopLogits(stored, options.top_logits, vocabulary)
        if all(sequence.key in own for sequence in _sequences(spec)):
            return None
    teacher = open_teacher(options.teacher)
    chat = chat_format(teacher)
    _check_vocabulary(teacher, chat, spec)
    # A teacher with another chat format would not predict the student's stop token.
    is_alike = (spec.chat.stop_id, spec.chat.source) == (chat.stop_id, chat.source)
    stop = None if is_alike else spec.chat.stop_id
    k = min(options.top_logits, vocabulary - 1)
    precision = spec.settings.parallel.precision
    name = storage.digest(teacher.identity, (k, vocabulary, stop), options.temperature, precision)
    folder = storage.private_cache("tokens") / f"teacher-{name}"
    with storage.explained(folder, storage.OTHER_CACHE):
        folder.mkdir(parents=True, exist_ok=True)
        folder.touch()
        logits = TopLogits(folder, k, vocabulary)
        model = LoadedModel(teacher, placement_of(spec.settings))
        _score_missing(model, teacher, spec, logits, stop)
    model.unload()
    memory.keep_freed_pages(False)
    model.compute.backend.release(after_failure=True)
    return logits


def store_in(folder: Path, logits: TopLogits | None, spec: RunSpec) -> None:
    """Give a run its own copy of the logits, so that it needs neither the teacher nor the cache."""
    if logits:
        logits.link_into(folder, (sequence.key for sequence in _sequences(spec)))


@torch.no_grad()
def _score_missing(
    model: LoadedModel, teacher: Target, spec: RunSpec, logits: TopLogits, stop: int | None
) -> None:
    lengths, targets = {}, {}  # by `key`, so that a repeated sequence is scored once
    for sequence in _sequences(spec, teacher.base.context):
        if (key := sequence.key) not in logits:
            lengths[key], targets[key] = len(sequence), sequence.targets
    if not lengths:
        return
    size = sum(targets.values()) * (8 * logits.k + 4)
    storage.require_space(logits.folder, size, "The teacher's logits", "Lower --top-logits.")
    log.info(f"{teacher.base.name} scores the data once, and its top {logits.k} logits are stored.")
    model.expect_images(spec.data.image_tokens)
    temperature = spec.settings.objective.temperature
    with (
        model.for_evaluation(max(lengths.values()), sum(lengths.values())) as (forward, packer),
        progress.task("Scoring with the teacher", len(lengths)) as task,
    ):
        missing = (sequence for sequence in _sequences(spec) if lengths.pop(sequence.key, None))
        while some := list(islice(missing, _IN_A_FILE)):
            began, found = time.monotonic(), dict[int, TopK]()
            for group in replace(packer, longest=0).group(some):
                pack = Pack.of(group, longest=0)
                outputs = forward(pack.to(forward.compute.device))
                top = outputs.tempered(temperature).top_k(logits.k, logits.vocabulary)
                if stop is not None:
                    top = top.certain_of(stop, pack.labels.to(top.ids.device) == stop)
                found |= by_key(top, pack)
                task.advance(len(group))
            logits.add(found, time.monotonic() - began)


def _sequences(spec: RunSpec, context: int | None = None) -> Iterator[TokenSequence]:
    """Every sequence that the run will meet, as the teacher sees it. Raises past its `context`."""
    assert isinstance(spec.batches.examples, Subset)
    for groups, store in (
        (spec.batches.first_epoch(), spec.batches.examples.store),
        (preferences.windows(spec.held_out), spec.held_out.store),
    ):
        for example in chain.from_iterable(groups):
            for sequence in store.for_teacher(example):
                if context and len(sequence) - 1 > context:
                    raise DataError(
                        f"{store.origin(sequence.example)}: the teacher would read "
                        f"{len(sequence):,} tokens, and has room for {context:,}.",
                        "Lower --max-length, or shorten the row's `teacher_context`.",
                    )
                yield sequence


def _check_vocabulary(teacher: Target, chat: ChatFormat, spec: RunSpec) -> None:
    """Raise unless the teacher has each of the student's tokens under the same id."""
    ours, theirs = spec.chat.tokenizer.vocabulary, chat.tokenizer.vocabulary
    writing = "a chat model with --teacher-writes" if chat.is_plain else "add --teacher-writes"
    rows = min(model.text_config.vocab_size for model in (teacher.base, spec.base))
    if odd := [token for token, id_ in ours.items() if theirs.get(token) != id_ or id_ >= rows]:
        raise ModelError(
            f"{teacher.base.name} has another vocabulary than {spec.base.name}: {len(odd):,} of "
            f"{len(ours):,} tokens differ, such as {min(odd)!r}. Their logits cannot be compared.",
            f"Use a teacher of the same family, or {writing} to train on its answers as text.",
        )
