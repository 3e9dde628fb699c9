"""The MLX exports, a model and an adapter, each written and then checked in mlx-lm."""

import logging
import tempfile
from collections.abc import Iterator
from functools import cached_property, partial
from importlib.util import find_spec
from pathlib import Path

import torch
from safetensors.torch import save_file

from tunesmith import storage
from tunesmith.backends.devices import DTYPES
from tunesmith.errors import ExportError
from tunesmith.exporters import agreement, hugging_face
from tunesmith.exporters.agreement import Agreement, fail
from tunesmith.exporters.destination import Staging
from tunesmith.exporters.job import ExportJob
from tunesmith.exporters.metadata import used_window
from tunesmith.exporters.mlx import families, runtime
from tunesmith.exporters.mlx.families import MERGE
from tunesmith.exporters.mlx.runtime import ELSEWHERE, Outline, call
from tunesmith.models.adapters import lora
from tunesmith.models.sources import Repository

log = logging.getLogger(__name__)


class MlxWriter:
    """Refuses what mlx-lm cannot run, before anything is written."""

    def __init__(self, job: ExportJob) -> None:
        self._job, self._base = job, job.target.base
        self._family = self._base.config.model_type
        self._contexts = agreement.contexts_of(job.prompts, self._base.context)
        if not (find_spec("mlx") and find_spec("mlx_lm")):
            remedy = 'On a Mac with Apple silicon or on Linux, run: pip install "mlx-lm[cpu]"'
            raise ExportError(f"--to {job.kind} needs mlx-lm, which is not installed.", remedy)
        if not call(runtime.has_family, self._family):
            raise ExportError(f"mlx-lm has no {self._family} models.", ELSEWHERE)

    def write_model(self, job: ExportJob, staging: Staging) -> tuple[list[Agreement], list[str]]:
        """Merge the model, and have mlx-lm convert it. It is also checked before quantising."""
        folder, quantize = staging.folder.resolve(), job.options.quantize
        bits = int(quantize.removesuffix("bit")) if quantize else None
        with tempfile.TemporaryDirectory(dir=folder) as scratch:
            merged, layout = Path(scratch), partial(families.translated_weight, self._base.config)
            kind = hugging_face.write_merged(job, merged, layout, copies=2).kind
            saved = Repository("the export", merged).read_json("config.json")
            config = families.translated_config(saved, self._base.config)
            storage.write_json(merged / "config.json", config)
            checks = [a.required(ELSEWHERE) for a in self._run(merged, None, kind)] if bits else []
            call(runtime.convert, merged, folder, bits, bool(bits) and job.options.dtype == "auto")
        limits = [*self._limits(call(runtime.outline, folder)), *self._write_tokenizer(folder)]
        for one in self._run(folder, None, quantize or kind):
            checks.append(one.tolerated("8bit") if bits else one.required(ELSEWHERE))
        return checks, _engines(limits)

    def write_adapter(self, job: ExportJob, staging: Staging) -> tuple[list[Agreement], list[str]]:
        """Write the adapter, for the base model's own files as mlx-lm loads them."""
        base, folder = self._base.repository, staging.folder.resolve()
        assert job.target.adapter
        self._base.weight_files()  # which downloads them
        try:
            model = call(runtime.outline, base.folder)
        except ExportError as error:
            raise ExportError(f"{base.name}, the adapter's base: {error.problem}", MERGE) from None
        config, tensors = families.translated_adapter(job.target.adapter, self._family, model)
        origin = {"base_model_name_or_path": base.name, "revision": base.commit}
        storage.write_json(folder / lora.CONFIG, origin | config)
        dtype = DTYPES.get(job.options.dtype)
        copies = {n: x.to(dtype or x.dtype, copy=True).contiguous() for n, x in tensors.items()}
        save_file(copies, folder / "adapters.safetensors")
        limits = [*self._limits(call(runtime.outline, base.folder, folder))]
        limits += self._write_tokenizer(folder, job.metadata.stop_ids)
        if others := " and ".join(self._differences(base.folder)):
            limits.append(
                "mlx-lm's commands take the base model's tokenizer, and so leave out the run's "
                f"own system prompt, template and tokens. The {others} then differ from training. "
                "Load the adapter with the card's code, or export it --to mlx."
            )
        checks = [one.required(MERGE) for one in self._run(base.folder, folder, "adapter")]
        return checks, _engines(limits)

    @cached_property
    def _expected(self) -> torch.Tensor:
        return agreement.predictions(self._job.target, self._contexts)

    def _run(self, model: Path, adapter: Path | None, kind: str) -> Iterator[Agreement]:
        """The agreement with the trained model, unless the check is off."""
        if self._job.options.check:
            logits = torch.from_numpy(call(runtime.predictions, model, adapter, self._contexts))
            yield agreement.compare(self._expected, logits.log_softmax(-1), "mlx-lm", kind)

    def _write_tokenizer(self, folder: Path, stops: list[int] | None = None) -> list[str]:
        """Write a tokenizer with which mlx-lm gives training's prompts. Returns what that costs."""
        metadata, limits = self._job.metadata, []
        metadata.write_for_adapter(folder)
        has_the_switch = "enable_thinking" in (metadata.template or "")
        if has_the_switch and "prompts" in self._differences(folder, stops):
            # mlx-lm always passes this argument, so the template's own default would never apply.
            pinned = "{%- set enable_thinking = left_undefined %}"
            metadata.chat.tokenizer.save(folder, f'{pinned}{{{{- "" }}}}{metadata.template}')
            limits.append("The chat template ignores enable_thinking, and does as in training.")
        if self._job.options.check and (others := self._differences(folder, stops)):
            fail(f"mlx-lm has other {' and '.join(others)} than training had", ELSEWHERE)
        return limits

    def _differences(self, folder: Path, stops: list[int] | None = None) -> list[str]:
        """What differs from training if mlx-lm takes its tokenizer from `folder`."""
        metadata, texts, chats = self._job.metadata, self._job.texts, self._job.chats
        found = call(runtime.tokens, folder, texts, [messages for messages, _ in chats], stops)
        differs = {
            "prompts": found.prompts != [ids for _, ids in chats],
            "stop tokens": not found.stops >= {*metadata.stop_ids},
            "token ids": found.texts != list(map(metadata.chat.tokenizer.encode, texts)),
        }
        return list(filter(differs.get, differs))

    def _limits(self, model: Outline) -> Iterator[str]:
        if self._job.has_images:
            yield "mlx-lm runs the language model alone, and reads no images."
        config, differs = self._base.text_config, "tokens its replies are not the trained model's."
        if (window := used_window(config)) and not model.has_window:
            yield f"mlx-lm ignores this model's sliding window, so past {window:,} {differs}"
        if "short_factor" in (rope := getattr(config, "rope_parameters", None) or {}):
            length = rope["original_max_position_embeddings"]
            yield f"mlx-lm has one set of LongRoPE factors, so past {length:,} {differs}"


def _engines(limits: list[str]) -> list[str]:
    for limit in limits:
        log.warning(limit)
    return ["mlx-lm loads it, as shown below.", *limits]
