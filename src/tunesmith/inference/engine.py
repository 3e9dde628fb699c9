"""The Engine, through which a model is run for inference, and the one that loads its own model."""

import gc
import math
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from typing import Protocol

import numpy as np
from torch import nn

from tunesmith.backends import is_compiled, machines, memory
from tunesmith.backends.devices import Compute, choose_backend, choose_compute
from tunesmith.config import DeviceOptions, MemoryOptions, Precision
from tunesmith.data.batching.packing import Packer
from tunesmith.errors import ConfigError, FitError
from tunesmith.memory import model_shape, workload
from tunesmith.memory.job import PlannedJob
from tunesmith.memory.plan import Plan, cache_limit, make_plan
from tunesmith.memory.workload import Workload
from tunesmith.models.forward.base import Forward, rope_thresholds
from tunesmith.models.forward.packed import PackedForward
from tunesmith.models.forward.probe import choose_forward, needs_fp32
from tunesmith.models.forward.rehearsal import Recipe
from tunesmith.models.layers import packed_for_decoding
from tunesmith.models.sources import Target
from tunesmith.models.weights.placement import Placement
from tunesmith.ops.pack import Pack
from tunesmith.ops.sequence import TokenSequence

_TRIAL_TOKENS = 64


class Engine(Protocol):
    """A model, loaded alone or in mid-training, that can be set up for each kind of inference."""

    @property
    def compute(self) -> Compute:
        """The device and precision that the model runs with."""

    def expect_images(self, tokens: int) -> None:
        """From now on, keep room for the vision tower on an image of so many tokens, if any."""

    def for_evaluation(
        self, longest: int, tokens: int
    ) -> AbstractContextManager[tuple[Forward, Packer]]:
        """A context for scoring `tokens` tokens, in sequences of at most `longest`."""

    def for_generation(self, prompt: int, new: int) -> AbstractContextManager[nn.Module]:
        """A context for generating `new` tokens after one prompt of `prompt` tokens."""

    def for_batches(
        self, prompt: int, new: int, count: int
    ) -> AbstractContextManager[tuple[Forward, Packer, int]]:
        """A context for generating `new` tokens after each of `count` prompts.

        The context's third value is the number of tokens that the KV cache has room for.
        """


class LoadedModel:
    """The Engine outside training. Weights load on first use, placed by a plan for each call."""

    def __init__(
        self, target: Target, options: DeviceOptions, judged_in: Precision | None = None
    ) -> None:
        """`judged_in` is the run's precision, which `auto` keeps if this device supports it."""
        if is_compiled(options.device):
            raise ConfigError("XLA is only for training.", "Use another --device.")
        self._target, self._image_tokens = target, 0
        self.placement: Placement | None = None  # made only once a plan fits, since it downloads
        precision, backend = options.precision, choose_backend(options.device)
        if precision == "auto" and judged_in and backend.is_native(judged_in):
            precision = judged_in
        self._use(choose_compute(backend.name, precision, target.base.stored_dtype), options)
        if precision == "auto" and self.compute.precision == "fp16":
            make_plan(self._job, {}).require_fit()
            if needs_fp32(target.base, self.compute, self._forward, self._trial_pack()):
                self._use(replace(self.compute, precision="fp32"), options)

    def _use(self, compute: Compute, options: DeviceOptions) -> None:
        self.compute, target, base = compute, self._target, self._target.base
        recipe = Recipe(lora=True, quantize=target.quantize)
        self._forward = choose_forward(base.config, self.compute, "auto", recipe)
        self._job = PlannedJob(
            model_shape.ModelShape(base),
            workload.of_generation(1, 1),
            machines.this_machine(self.compute, options.memory_bytes),
            "inference",
            tuned=self._forward.kind is PackedForward,
            quantize=target.quantize,
            quantize_experts=target.quantize_experts,
            blocks=self._forward.fusion.blocks,
            trains_vision=bool(target.adapter and target.adapter.on_vision),
        )
        thresholds = rope_thresholds(base.text_config)
        self._packer = workload.packer(self.compute.backend, thresholds, self._job.tuned)

    def expect_images(self, tokens: int) -> None:
        if tokens and not self._job.tuned:
            raise ConfigError(
                f"Images need tunesmith's own forward pass, which {self._target.base.name} cannot "
                "use on this device.",
                "Try another --device or --precision.",
            )
        self._image_tokens = max(self._image_tokens, tokens)

    def _plan(self, work: Workload) -> Plan:
        work = replace(work, image_tokens=self._image_tokens)
        return make_plan(replace(self._job, workload=work), {})

    def unload(self) -> None:
        """Free the weights, so that another model fits. They load again on the next use."""
        self.placement = None
        gc.collect()

    def new_forward(self) -> Forward:
        """Another forward pass on the placed model, for the adapter that it has now."""
        assert self.placement
        return self._forward(self.placement.model, self.compute)

    def _trial_pack(self) -> Pack:
        """A pack to test fp16 on: BOS, whose activations are largest, then common tokens."""
        config = self._target.base.text_config
        ids = np.linspace(0, config.vocab_size // 8, _TRIAL_TOKENS, dtype=np.int32)
        ids[0] = getattr(config, "bos_token_id", None) or 0
        ids = ids[: self._target.base.context]
        return Pack.of([TokenSequence(ids, np.ones(len(ids), bool))])

    @contextmanager
    def for_generation(self, prompt: int, new: int) -> Iterator[nn.Module]:
        with self._placed(workload.of_generation(prompt, new)) as (model, _):
            yield model

    def for_evaluation(
        self, longest: int, tokens: int
    ) -> AbstractContextManager[tuple[Forward, Packer]]:
        return self._with_forward(workload.of_evaluation(longest, tokens, self._packer))

    @contextmanager
    def for_batches(
        self, prompt: int, new: int, count: int
    ) -> Iterator[tuple[Forward, Packer, int]]:
        """The batch is as large as fits without making a resident model stream its layers."""
        new += self._job.state_tokens

        def streamed_layers(rows: int) -> float:
            plan = self._plan(workload.of_batches(prompt, new, rows, self._packer))
            return plan.levers.stream_layers if plan.fits else math.inf

        most = self.compute.backend.most_rows if self._job.tuned else 1
        rows, least = min(count, most), streamed_layers(1)
        while rows > 1 and streamed_layers(rows) > (least and self._job.shape.depth):
            rows //= 2
        work = workload.of_batches(prompt, new, rows, self._packer)
        with self._with_forward(work) as (forward, packer):
            yield forward, packer, work.cached_tokens

    @contextmanager
    def _with_forward(self, work: Workload) -> Iterator[tuple[Forward, Packer]]:
        with self._placed(work) as (model, options):
            forward = self._forward(model, self.compute)
            try:
                yield forward, self._packer.limited_to(options.pack_tokens)
            finally:
                forward.release()

    @contextmanager
    def _placed(self, work: Workload) -> Iterator[tuple[nn.Module, MemoryOptions]]:
        plan = self._plan(work)
        plan.require_fit()
        try:
            memory.keep_freed_pages(False)
            self.placement = self.placement or self._target.place(self.compute)
            self.placement.apply(plan.levers, work.fullest)
            self.placement.cache_limit = cache_limit(plan)
            memory.keep_freed_pages(plan.keep_pages)
            model, spare = self.placement.model, plan.budget_bytes - plan.peak_memory_bytes
            room = spare // 2 if work.cached_tokens else 0
            with packed_for_decoding(model, self.compute.multiply, room):
                yield model, plan.levers
        except Exception as error:
            if not memory.is_out_of_memory(error):
                raise
            remedy = "Close other programs, or say with --memory how much is really free."
            raise FitError(f"{self._target.base.name} ran out of memory.", remedy) from error
