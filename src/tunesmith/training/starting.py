"""Starting a run and resuming one. All that can be refused is refused before the weights load."""

import logging
import shutil
from contextlib import AbstractContextManager
from pathlib import Path

import numpy as np

from tunesmith import progress, storage
from tunesmith.config import LEVERS, RunSettings, Settings, combine
from tunesmith.data import health
from tunesmith.data.blocks import Blocks
from tunesmith.data.ordering import Subset
from tunesmith.data.sources import Source, as_given, find_eval_sources, require_sources
from tunesmith.data.store import TokenStore
from tunesmith.errors import DataError, RunError
from tunesmith.evaluation.harness import load_tasks
from tunesmith.hardware import matmul
from tunesmith.hardware.devices import DTYPES, Compute, choose_device
from tunesmith.models.targets import Target, find_target
from tunesmith.planning import scratch
from tunesmith.planning.drafting import Draft, complete, draft_run
from tunesmith.planning.encoding import chat_format, unlearned_markers
from tunesmith.planning.resolving import portable
from tunesmith.planning.tokens import RunData
from tunesmith.runs import answers, checkpoints, logbook
from tunesmith.runs.folder import RunFolder, Summary
from tunesmith.training import examining
from tunesmith.training.session import Session

log = logging.getLogger(__name__)


def start(
    sources: list[Source],
    eval_sources: list[Source],
    asked: Settings,
    folder: RunFolder,
    overwrite: bool,
) -> Summary:
    again = "then run the command again"
    with logbook.keeping() as book, storage.explained(folder.name, again):
        folder.check_free(overwrite)
        with folder.requested(_request(sources, eval_sources, asked)):
            folder.check_free(overwrite)  # another process may have finished here meanwhile
            tasks = load_tasks(asked)
            draft = draft_run(sources, eval_sources, asked)
            _check_start(draft, folder)
            if _finds_unlearned_markers(draft):
                draft = draft_run(sources, eval_sources, asked)
                _check_start(draft, folder)
            questions = examining.questions_for(draft)
            _announce(draft)
            session = Session(folder, draft, tasks)

            # An earlier run goes only now, when nothing is left that could refuse this one.
            folder.clear()
            book.write_to(folder.log)
            answers.write(folder.answers, questions)
            places = (folder.train_tokens, folder.eval_tokens)
            for store, place in zip(draft.data.stores, places, strict=False):
                with storage.staged(place) as copy:
                    store.copy_to(copy)
            if draft.settings.from_scratch:
                with storage.staged(folder.architecture) as copy:
                    shutil.copytree(draft.base.repository.folder, copy, dirs_exist_ok=True)
            with _resumable(folder):
                return session.run()


def resume(folder: RunFolder, device: str | None, memory: str | None, keep_data: bool) -> Summary:
    if folder.is_ours and folder.request.exists():  # killed before it began
        asked = combine(folder.request, {"device": device, "memory": memory})
        sources = require_sources(asked.data, asked)
        eval_sources = find_eval_sources(asked.data, asked.eval_data, asked)
        return start(sources, eval_sources, asked, folder, overwrite=True)
    settings = folder.read_settings()
    if summary := folder.read_summary():
        log.info(f"{folder.name} has already finished.")
        return summary
    with logbook.keeping() as book, _resumable(folder), folder.locked():
        book.write_to(folder.log)
        folder.sweep()
        held_out = TokenStore(folder.eval_tokens) if folder.eval_tokens.exists() else None
        data = RunData(TokenStore(folder.train_tokens), held_out)
        if not keep_data:
            _check_unchanged(data, folder)
        target, tasks = _start_again(settings, folder), load_tasks(settings)
        compute = _compute_again(settings, device)
        where = {"device": compute.device.type, "matmul": compute.matmul}
        where |= {"memory": memory} if memory else {}
        open_again = settings.model_copy(update=where | dict.fromkeys(LEVERS))
        chat = chat_format(target, data.train.recipe.template)
        draft = None if device or memory else complete(settings, target.base, chat, data, compute)
        # Other levers would change the rounding, so the frozen ones may use up the margin.
        if draft is None or draft.plan.peak_memory_bytes > draft.plan.budget_bytes:
            draft = complete(open_again, target.base, chat, data, compute)
            draft.plan.require_fit()
        _announce(draft)
        session = Session(folder, draft, tasks)
        if checkpoint := checkpoints.newest(folder.checkpoints):
            session.restore(checkpoint)
        log.info(f"Resuming after step {session.learner.state.step}.")
        return session.run()


def _start_again(settings: RunSettings, folder: RunFolder) -> Target:
    if settings.from_scratch:
        return scratch.open_target(folder.architecture, settings)
    target = find_target(str(settings.model), settings.revision)
    if target.base.revision() != settings.revision:
        raise RunError(
            f"{settings.model} has changed since {folder.name} started.",
            "Restore that model, or start a new run.",
        )
    return target


def _finds_unlearned_markers(draft: Draft) -> bool:
    """The draft could not look at weights that it was not to download."""
    if draft.settings.from_scratch or draft.base.is_downloaded or not draft.data.train.has_chats:
        return False
    draft.base.weight_files()
    return bool(unlearned_markers(draft.base, draft.chat))


def _resumable(folder: RunFolder) -> AbstractContextManager[None]:
    return storage.explained(folder.name, f"then go on with `tunesmith resume {folder.name}`")


def _request(sources: list[Source], eval_sources: list[Source], asked: Settings) -> Settings | None:
    """The command, in a form that works from any folder. Records from Python have none."""
    data, eval_data = as_given(sources), as_given(eval_sources)
    if data is None or (eval_sources and eval_data is None):
        return None
    return portable(asked).model_copy(update={"data": data, "eval_data": eval_data})


def _check_start(draft: Draft, folder: RunFolder) -> None:
    inputs = [draft.base.name, *(report.path for s in draft.data.stores for report in s.files)]
    inputs += [*(draft.settings.data or ()), *(draft.settings.eval_data or ())]
    if doomed := next((name for name in inputs if name and folder.would_replace(Path(name))), None):
        raise RunError(
            f"{doomed} is inside {folder.name}, and the new run would replace it.",
            "Name another folder with -o.",
        )
    draft.plan.require_fit()
    remedy = "Free some space, name another disk with -o, or use --checkpoint-every 0."
    storage.require_space(folder.path, draft.plan.disk_bytes["run"], "The run", remedy)


def _announce(draft: Draft) -> None:
    settings, plan, batches = draft.settings, draft.plan, draft.batches
    examples = batches.examples
    method: str = "from scratch" if settings.from_scratch else settings.method
    method += f" on {settings.quantize} weights" if settings.quantize else ""
    lines = [
        f"Training {plan.trainable_parameters:,} weights ({method}) on the {draft.path.name} "
        f"path: {draft.compute}.",
        f"{health.count(batches.steps, 'step')} of {batches.batch_size} from "
        f"{health.count(len(examples), 'block' if settings.from_scratch else 'example')}, with "
        f"{len(draft.held_out) or 'none'} held out; learning rate {settings.learning_rate:g}.",
        f"Plan: {storage.format_bytes(plan.peak_memory_bytes)} of "
        f"{storage.format_bytes(plan.budget_bytes)}, about {progress.rough(plan.seconds or 0)}, "
        f"with {plan.describe_levers()}.",
    ]
    if settings.weights:
        lines += _describe_mix(examples.source if isinstance(examples, Blocks) else examples)
    log.info("\n".join(lines + plan.suggestions))


def _describe_mix(examples: Subset) -> list[str]:
    files, numbers = examples.store.column("file"), examples.numbers
    parts = np.array([report.part for report in examples.store.files])[files[numbers]]
    names = {report.part: report.name for report in reversed(examples.store.files)}
    return [
        f"{names[part]}: {np.mean(parts == part):.0%} of an epoch, with each example "
        f"{np.sum(parts == part) / len(np.unique(numbers[parts == part])):.3g} times."
        for part in np.unique(parts)
    ]


def _compute_again(settings: RunSettings, device: str | None) -> Compute:
    """As the run was frozen, but with the default matmul if that one does not work here."""
    place = choose_device(device or settings.device)
    works = settings.matmul in matmul.rates(place, DTYPES[settings.precision])
    return Compute(place, settings.precision, settings.matmul if works else "torch")


def _check_unchanged(data: RunData, folder: RunFolder) -> None:
    if changed := [name for store in data.stores for name in health.changed_files(store)]:
        raise DataError(
            f"{', '.join(changed)} has changed since {folder.name} started.",
            "To finish on the data as it was, add --keep-data. To train on it as it is now, "
            "start a new run.",
        )
