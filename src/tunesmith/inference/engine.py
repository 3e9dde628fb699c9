"""The Engine, through which a model is run for inference, and the one that loads its own model."""

import gc
import math
import operator
import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager
from dataclasses import replace
from functools import cache
from typing import NamedTuple, Protocol

import numpy as np

from tunesmith.backends import is_compiled, machines, memory
from tunesmith.backends.devices import Compute, choose_backend, choose_compute
from tunesmith.config import DeviceOptions, Precision
from tunesmith.data.batching.packing import Packer
from tunesmith.errors import ConfigError, FitError
from tunesmith.inference.generator import Generator, Room
from tunesmith.memory import model_shape, workload
from tunesmith.memory.job import PlannedJob
from tunesmith.memory.layer import inherited_share
from tunesmith.memory.plan import Plan, cache_limit, make_plan
from tunesmith.memory.workload import Workload
from tunesmith.models.forward.base import Forward, rope_thresholds
from tunesmith.models.forward.blocks import fused_weights
from tunesmith.models.forward.packed import PackedForward
from tunesmith.models.forward.probe import choose_forward, needs_fp32
from tunesmith.models.forward.rehearsal import Recipe
from tunesmith.models.layers import packed_for_decoding
from tunesmith.models.sources import Target
from tunesmith.models.weights.placement import Placement
from tunesmith.ops.pack import Pack
from tunesmith.ops.sequence import TokenSequence

_TRIAL_TOKENS = 64
_CHAT_TOKENS = 4096  # that the Generator for a single reply has room for
_MOST_KEPT_BYTES = 2**30
_ROWS_FOR_EACH_WHOLE = 8  # replies at once, for each sequence of the full length that fits

_Planned = tuple[Workload, Plan]


class _Needs(NamedTuple):
    """What a Generator is planned for. It also serves any call that needs less."""

    prompt: int
    longest: int  # with the reply
    rows: int
    image_tokens: int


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

    def for_generation(
        self, prompt: int, new: int, count: int
    ) -> AbstractContextManager[Generator]:
        """A context for `count` replies. None has a longer `prompt`, or more tokens in all."""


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
        self._kept: tuple[_Needs, Generator] | None = None
        self._keeping = ExitStack()  # what that Generator needs to stay as it is
        self._cache_bytes, self._in_use = 0, threading.RLock()  # threads take turns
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
            Workload(1, 1, step_tokens=1, cached_tokens=2),
            machines.this_machine(self.compute, options.memory_bytes),
            "inference",
            tuned=self._forward.kind is PackedForward,
            quantize=target.quantize,
            quantize_experts=target.quantize_experts,
            blocks=self._forward.fusion.blocks,
            trains_vision=bool(target.adapter and target.adapter.on_vision),
        )
        thresholds = rope_thresholds(base.text_config)
        tuned, share = self._job.tuned, inherited_share(self._job)
        self._packer = workload.packer(compute.backend, thresholds, tuned, inherited_share=share)

    def expect_images(self, tokens: int) -> None:
        if tokens and not self._job.tuned:
            raise ConfigError(
                f"Images need tunesmith's own forward pass, which {self._target.base.name} cannot "
                "use on this device.",
                "Try another --device or --precision.",
            )
        self._image_tokens = max(self._image_tokens, tokens)

    def _plan(self, work: Workload) -> _Planned:
        work = replace(work, image_tokens=self._image_tokens)
        return work, make_plan(replace(self._job, workload=work), {})

    def unload(self) -> None:
        """Free the weights, so that another model fits. They load again on the next use."""
        self._close_generator()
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
    def for_evaluation(self, longest: int, tokens: int) -> Iterator[tuple[Forward, Packer]]:
        with self._in_use:
            self._close_generator()
            planned = self._plan(workload.of_evaluation(longest, tokens, self._packer))
            with self._placed(planned) as placed:
                yield placed

    @contextmanager
    def for_generation(self, prompt: int, new: int, count: int) -> Iterator[Generator]:
        """The Generator stays for later calls, with its cached prefixes and its recorded steps.

        It does not after an error, or if it holds a large cache that only a batch could use.
        """
        with self._in_use, self._explained():
            stays = False
            try:
                yield self.generator(prompt, new, count)
                stays = count == 1 or self._cache_bytes <= _MOST_KEPT_BYTES
            finally:
                if not stays:
                    self._close_generator()

    def generator(self, prompt: int, new: int, count: int) -> Generator:
        """A Generator for such replies, which lasts until the model is put to another use."""
        count = min(count, self.compute.backend.most_rows if self._job.tuned else 1)
        needs = _Needs(prompt, prompt + new, count, self._image_tokens)
        if not (self._kept and all(map(operator.le, needs, self._kept[0]))):
            self._close_generator()
            for_a_chat = self._for_a_chat(needs) if count == 1 and self._job.tuned else None
            needs, planned, room = for_a_chat or (needs, *self._plan_generation(needs))
            forward, packer = self._keeping.enter_context(self._placed(planned))
            generator = self._keeping.enter_context(closing(Generator.of(forward, packer, room)))
            self._kept = (needs, generator)
            self._cache_bytes = room.tokens * self._job.cached_token_bytes
        return self._kept[1]

    def _close_generator(self) -> None:
        self._kept = None
        self._keeping.close()

    def _for_a_chat(self, needs: _Needs) -> tuple[_Needs, _Planned, Room] | None:
        """A plan with room for the turns that may follow, unless that would cost speed."""
        limits = (self._target.base.context or math.inf, *self._packer.thresholds)
        most = min((limit for limit in limits if limit >= needs.longest), default=needs.longest)
        longest = int(min(most, max(_CHAT_TOKENS, 2 * needs.longest)))
        roomy = needs._replace(prompt=longest, longest=longest)
        (work, plan), room = self._plan_generation(roomy)
        return (roomy, (work, plan), room) if plan.fits and room.is_resident else None

    def _plan_generation(self, needs: _Needs) -> tuple[_Planned, Room]:
        """The cache is as large as fits without making a resident model stream its layers."""
        job = self._job

        @cache
        def planned(whole: int) -> tuple[_Planned, int]:
            """For a cache that holds so many of the longest sequences. Most are far shorter."""
            rows = whole if job.state_tokens else min(needs.rows, whole * _ROWS_FOR_EACH_WHOLE)
            cached = whole * needs.longest + rows * job.state_tokens
            work = workload.of_generation(needs.prompt, rows, cached, self._packer)
            return self._plan(work), rows

        def streamed_layers(whole: int) -> float:
            (_, plan), _ = planned(whole)
            return plan.levers.stream_layers if plan.fits else math.inf

        whole, least = needs.rows, streamed_layers(1)
        if job.backend.is_host:  # where the packed weights need the room more
            (_, plan), _ = planned(1)
            spare = (plan.budget_bytes - plan.peak_memory_bytes) // job.cached_token_bytes
            whole = max(1, min(whole, spare // 3 // (needs.longest + job.state_tokens)))
        while whole > 1 and streamed_layers(whole) > (least and job.shape.depth):
            whole //= 2
        (work, plan), rows = planned(whole)
        room = Room(whole * needs.longest, rows, needs.longest, not plan.levers.stream_layers)
        return (work, plan), room

    @contextmanager
    def _placed(self, planned: _Planned) -> Iterator[tuple[Forward, Packer]]:
        work, plan = planned
        plan.require_fit()
        with self._explained():
            memory.keep_freed_pages(False)
            self.placement = self.placement or self._target.place(self.compute)
            # DoRA also reads each weight, for its norms.
            is_dora = self._target.adapter and self._target.adapter.is_dora
            blocks = frozenset() if is_dora or not self._job.tuned else self._job.blocks
            packable = fused_weights(self.placement.model, blocks)
            self.placement.apply(plan.levers, work.fullest, packable)
            self.placement.cache_limit = cache_limit(plan)
            memory.keep_freed_pages(plan.keep_pages)
            forward, spare = self.new_forward(), plan.budget_bytes - plan.peak_memory_bytes
            room = spare // 2 if work.cached_tokens else 0
            try:
                with packed_for_decoding(forward.model, self.compute.multiply, room):
                    yield forward, self._packer.limited_to(plan.levers.pack_tokens)
            finally:
                forward.release()

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if not memory.is_out_of_memory(error):
                raise
            remedy = "Close other programs, or say with --memory how much is really free."
            raise FitError(f"{self._target.base.name} ran out of memory.", remedy) from error
