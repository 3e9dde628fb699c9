"""The models that are served. Adapters of one base share its weights, and take turns on it."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path

from tunesmith.config import Precision, ServeOptions
from tunesmith.data.chat.chat_format import ChatFormat
from tunesmith.data.chat.tool_calls import CallReader
from tunesmith.data.prompting import Prompting
from tunesmith.errors import ConfigError
from tunesmith.inference import waves
from tunesmith.inference.loaded import LoadedModel
from tunesmith.models.adapters.lora import Adapter
from tunesmith.models.forward.base import Forward, rope_thresholds
from tunesmith.models.layers import Dropout, remove_adapter
from tunesmith.models.targets import Target

_USUAL_LENGTH = 4096
_IMAGE_TOKENS = 1280  # that the tower has room for in the plan


@dataclass(eq=False)
class Served:
    """A model under the name that clients ask for."""

    name: str
    target: Target
    chat: ChatFormat
    prompting: Prompting = field(default_factory=Prompting)
    report: Path | None = None
    parent: str | None = None  # the served model that it was tuned from
    precision: Precision | None = None  # that its run was judged in
    calls: CallReader | None = field(init=False)

    def __post_init__(self) -> None:
        self.calls = CallReader.of(self.chat)

    def max_length(self, options: ServeOptions) -> int:
        """The most tokens in a prompt and its reply. By default, RoPE stays as it is over them."""
        base = self.target.base
        if base.context and (options.max_length or 0) > base.context:
            raise ConfigError(
                f"{self.name} has room for {base.context:,} tokens.", "Lower --max-length."
            )
        limits = [_USUAL_LENGTH, base.context or _USUAL_LENGTH, *rope_thresholds(base.text_config)]
        return options.max_length or min(limits)


class SharedBase:
    """One copy of a base model's weights, resident until `stack` closes, and its served models."""

    def __init__(self, models: Sequence[Served], options: ServeOptions, stack: ExitStack) -> None:
        first, length = models[0], models[0].max_length(options)
        self.models, self.loaded = models, LoadedModel(first.target, options, first.precision)
        if first.chat.processor:
            self.loaded.expect_images(min(length, _IMAGE_TOKENS))
        batches = self.loaded.for_batches(length - 1, 1, options.max_batch)
        self._forward, self.packer, self.room = stack.enter_context(batches)
        self.in_waves = waves.in_waves(self._forward, self.packer, length) is not None
        self.state_tokens = getattr(self._forward, "state_tokens", 0)
        self._current, self._forwards = first, {first: self._forward}
        self._adapters: dict[Served, Adapter | None] = {m: m.target.adapter for m in models}

    def use(self, model: Served) -> Forward:
        """The forward pass of one of its models. That of the last is unfit until its next turn."""
        if model is not self._current:
            self._forward.release()
            remove_adapter(self._forward.model)
            if adapter := self._adapters[model]:  # which from now on stays on the device
                compute = self.loaded.compute
                self._adapters[model] = adapter.attach(self._forward.model, compute, Dropout())
            if model in self._forwards:
                self._forwards[model].engage()
            else:
                self._forwards[model] = self.loaded.new_forward()
            self._current, self._forward = model, self._forwards[model]
        return self._forward


def by_base(models: Sequence[Served]) -> list[list[Served]]:
    """The models in groups that share weights. A base joins its adapter's, however quantised."""
    groups: dict[tuple[object, ...], list[Served]] = {}
    for model in sorted(models, key=lambda model: model.target.adapter is None):
        target, base = model.target, model.target.base
        key: tuple[object, ...] = (base.name, base.revision(), base.text_config.vocab_size)
        if target.adapter:
            key += (target.quantize, target.quantize_experts)
        else:
            key = next((other for other in groups if other[: len(key)] == key), key)
        groups.setdefault(key, []).append(model)
    return list(groups.values())
