"""Scoring the data with a teacher, under its own memory plan and before the student loads."""

import logging
import time
from collections.abc import Iterator
from dataclasses import replace
from itertools import islice
from pathlib import Path

import torch

from tunesmith import progress, storage
from tunesmith.backends import memory
from tunesmith.config import DeviceOptions, RunSettings, Settings
from tunesmith.data.batching.ordering import Subset
from tunesmith.data.store import TokenStore
from tunesmith.data.tokenize.examples import Example
from tunesmith.data.tokenize.objectives import as_the_teacher_sees
from tunesmith.errors import DataError, ModelError
from tunesmith.evaluation import preferences
from tunesmith.inference.loaded import LoadedModel
from tunesmith.models.targets import Target, find_target
from tunesmith.ops.outputs import TopK
from tunesmith.ops.pack import Pack
from tunesmith.ops.sequence import TokenSequence
from tunesmith.runs.folder import fetch_target, find_weights, require_finished
from tunesmith.runs.scores import TeacherScores, by_sequence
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


def score(spec: RunSpec, stored: Path | None = None) -> TeacherScores | None:
    """Have the teacher score what the run will meet, into the cache, where a killed job goes on.

    Returns None if the run has no use for its logits, or has all of them in `stored`.
    """
    settings = spec.settings
    if not settings.objective.teacher or settings.objective.teacher_writes:
        return None
    if stored:
        own = TeacherScores(stored)
        if all(sequence.key in own for sequence, _ in _views(spec)):
            return None
    teacher = open_teacher(settings.objective.teacher)
    _check_vocabulary(teacher, spec)
    vocabulary = spec.chat.tokenizer.size
    k = min(settings.objective.top_logits, vocabulary - 1)
    stop = _stop_to_teach(teacher, spec)
    shape = (k, vocabulary, stop)
    name = storage.digest(
        teacher.identity, shape, settings.objective.temperature, settings.parallel.precision
    )
    folder = storage.private_cache("tokens") / f"teacher-{name}"
    with storage.explained(folder, "or point TUNESMITH_CACHE at another folder"):
        folder.mkdir(parents=True, exist_ok=True)
        folder.touch()
        scores = TeacherScores(folder)
        sizes = {
            s.key: (len(s), s.targets) for s, _ in _checked(spec, teacher) if s.key not in scores
        }
        if not sizes:
            return scores
        size = sum(targets for _, targets in sizes.values()) * (8 * k + 4)
        storage.require_space(folder, size, "The teacher's logits", "Lower --top-logits.")
        log.info(f"{teacher.base.name} scores the data once, and its top {k} logits are stored.")
        loaded, lengths = (
            LoadedModel(teacher, placement_of(settings)),
            [n for n, _ in sizes.values()],
        )
        loaded.expect_images(spec.data.image_tokens)
        missing = (sequence for sequence, _ in _views(spec) if sizes.pop(sequence.key, None))
        _score_all(loaded, missing, lengths, scores, settings, (k, vocabulary), stop)
    loaded.unload()
    memory.keep_freed_pages(False)
    memory.release_after_failure(loaded.compute.device)
    return scores


def store_in(folder: Path, scores: TeacherScores | None, spec: RunSpec) -> None:
    """Give a run its own copy of the scores, so that it needs neither the teacher nor the cache."""
    if scores:
        scores.link_into(folder, (sequence.key for sequence, _ in _views(spec)))


@torch.no_grad()
def _score_all(
    teacher: LoadedModel,
    sequences: Iterator[TokenSequence],
    lengths: list[int],
    scores: TeacherScores,
    settings: RunSettings,
    top: tuple[int, int],
    stop: int | None,
) -> None:
    with (
        teacher.for_evaluation(max(lengths), sum(lengths)) as (forward, packer),
        progress.task("Scoring with the teacher", len(lengths)) as task,
    ):
        while some := list(islice(sequences, _IN_A_FILE)):
            began, found = time.monotonic(), dict[int, TopK]()
            for group in replace(packer, longest=0).group(some):
                pack = Pack.of(group, longest=0)
                outputs = forward(pack.to(forward.compute.device)).tempered(
                    settings.objective.temperature
                )
                said = outputs.top_k(*top)
                if stop is not None:
                    said = said.certain_of(stop, pack.labels.to(said.ids.device) == stop)
                found |= by_sequence(said, pack)
                task.advance(len(group))
            scores.add(found, time.monotonic() - began)


def _stop_to_teach(teacher: Target, spec: RunSpec) -> int | None:
    """The student's stop token, if the teacher has another chat format and would not predict it."""
    ours, theirs = spec.chat, chat_format(teacher)
    is_alike = (ours.stop_id, ours.source) == (theirs.stop_id, theirs.source)
    return None if is_alike else ours.stop_id


def _views(spec: RunSpec) -> Iterator[tuple[TokenSequence, TokenStore]]:
    """Every sequence that the run will meet, as the teacher sees it, and where it is stored."""
    trained = spec.batches.examples
    assert isinstance(trained, Subset)
    parts: list[tuple[Iterator[list[Example]], TokenStore]] = [
        (spec.batches.first_epoch(), trained.store),
        (preferences.windows(spec.held_out), spec.held_out.store),
    ]
    for batches, store in parts:
        for example in (example for examples in batches for example in examples):
            yield from ((sequence, store) for sequence in as_the_teacher_sees(example, store))


def _checked(spec: RunSpec, teacher: Target) -> Iterator[tuple[TokenSequence, TokenStore]]:
    for sequence, store in _views(spec):
        if (context := teacher.base.context) and len(sequence) - 1 > context:
            raise DataError(
                f"{store.origin(sequence.example)}: the teacher would read {len(sequence):,} "
                f"tokens, and has room for {context:,}.",
                "Lower --max-length, or shorten the row's `teacher_context`.",
            )
        yield sequence, store


def _check_vocabulary(teacher: Target, spec: RunSpec) -> None:
    """Raise unless the teacher has each of the student's tokens under the same id."""
    chat = chat_format(teacher)
    ours, theirs = spec.chat.tokenizer.vocabulary, chat.tokenizer.vocabulary
    writing = "a chat model with --teacher-writes" if chat.is_plain else "add --teacher-writes"
    rows = min(model.text_config.vocab_size for model in (teacher.base, spec.base))
    if odd := [token for token, id_ in ours.items() if theirs.get(token) != id_ or id_ >= rows]:
        raise ModelError(
            f"{teacher.base.name} has another vocabulary than {spec.base.name}: {len(odd):,} of "
            f"{len(ours):,} tokens differ, such as {min(odd)!r}. Their logits do not compare.",
            f"Use a teacher of the same family, or {writing} to train on its answers as text.",
        )
