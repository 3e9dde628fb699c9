"""One writer for each export format: a PEFT adapter, a transformers model, and GGUF."""

import logging
from collections import Counter

from tunesmith import storage
from tunesmith.backends.devices import DTYPES
from tunesmith.errors import ExportError
from tunesmith.exporters import agreement, destination, engines, merging, readback
from tunesmith.exporters.job import ExportJob
from tunesmith.models.build import build_skeleton
from tunesmith.models.targets import find_target

log = logging.getLogger(__name__)


def write_adapter(job: ExportJob) -> None:
    """Write the adapter in PEFT's format. It is compared bit for bit, and so need not be run."""
    base, adapter = job.target.base, job.target.adapter
    if adapter is None:
        raise ExportError(f"{base.name} is a whole model, with no adapter.", "Export it --to hf.")
    if dtype := DTYPES.get(job.options.dtype):
        adapter = adapter.cast(dtype)
    if "check" in job.options.model_fields_set:
        log.warning("--check and --no-check do not apply: an adapter is compared bit for bit.")
    with destination.writing(job) as folder:
        adapter.save(folder)
        job.metadata.write_for_adapter(folder)
        readback.check_adapter(folder, adapter, job.metadata, job.prompts)
        card = job.card([], [], list(engines.for_adapter(adapter, base)))
        (folder / "README.md").write_bytes(card.encode())


def write_model(job: ExportJob) -> None:
    """Write a transformers model, with any adapter merged in."""
    target, metadata, checks = job.target, job.metadata, []
    with destination.writing(job) as folder:
        merges = merging.plan_merge(target, build_skeleton(target.base.config))
        dtype = DTYPES.get(job.options.dtype) or merging.dtype_that_keeps_the_tune(merges)
        size = sum(merge.stored.size(dtype) for merge in merges)
        storage.require_space(job.to, size, "The export", destination.FREE_SPACE)
        types = Counter(m.stored.cast(dtype) for m in merges if m.stored.dtype.is_floating_point)
        ((usual, _),) = types.most_common(1)

        merging.write_merged(merges, folder, dtype)
        metadata.write_for_model(folder, target.base.repository.read_json("config.json"), usual)
        splits_alike = readback.check_model(folder, merges, dtype, metadata, job.prompts)
        if job.options.check:
            contexts = agreement.contexts_of(job.prompts, target.base.context)
            both = [agreement.predictions(t, contexts) for t in (target, find_target(str(folder)))]
            name = next((name for name, one in DTYPES.items() if one == usual), "fp32")
            checks.append(agreement.compare(both[0], both[1], "transformers", name).required())
            log.info(str(checks[0]))
        card = job.card([], checks, list(engines.for_model(usual, splits_alike)))
        (folder / "README.md").write_bytes(card.encode())


def write_gguf(job: ExportJob) -> None:
    """Write a GGUF file. Its writer is imported only now, to keep start-up short."""
    from tunesmith.exporters.gguf import writer

    writer.write_gguf(job)


WRITERS = {"adapter": write_adapter, "hf": write_model, "gguf": write_gguf}
