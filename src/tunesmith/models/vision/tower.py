"""The vision tower: the model's own forward pass on one image, as far as its decoder.

So no family's code is copied. Its class places the tower's output, counts positions and makes the
masks, and what it then hands to the decoder is kept.
"""

import inspect
from collections.abc import Callable
from functools import cached_property, partial
from typing import Any, NoReturn

import torch
import transformers
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from tunesmith.backends.devices import Compute
from tunesmith.errors import ModelError
from tunesmith.models import structure
from tunesmith.models.build import build_skeleton, fill_buffers, quietly
from tunesmith.models.sources import ModelSource
from tunesmith.models.vision import kernels
from tunesmith.models.vision.features import FeatureCache, Features
from tunesmith.models.weights.files import WeightSource
from tunesmith.vision import pictures
from tunesmith.vision.pictures import Picture
from tunesmith.vision.processor import Processor

_RECENT = 4  # images of prompts, so that a chat's next turn does not run the tower again


class _ReachedTheDecoder(Exception):  # noqa: N818 (it is no error)
    def __init__(self, inputs: dict[str, Any]) -> None:
        self.inputs = inputs


class Tower:
    """A model's vision tower and projector. They load when an image first needs them."""

    def __init__(
        self, source: ModelSource, compute: Compute, weights: WeightSource, learns: bool
    ) -> None:
        """With `learns`, all of its weights train once it has joined a model."""
        self._source, self._compute, self._weights, self._learns = source, compute, weights, learns
        self._processor = Processor(source.repository.folder, source.config.model_type)
        self._recent: dict[int, Features] = {}
        self.has_joined = False

    def join(self, model: nn.Module) -> None:
        """Become part of `model`, to be adapted or trained. From now on nothing is cached."""
        if self.has_joined:
            return
        self.has_joined = True
        for name, tower in structure.vision_towers(self._shell).items():
            structure.set_module(model, name, tower.requires_grad_(self._learns))
            for stack in (m for m in tower.modules() if isinstance(m, nn.ModuleList)):
                for block in stack:
                    vars(block)["forward"] = partial(_checkpointed, block.forward)

    def features(self, key: int) -> Features:
        """The features of the picture with this key."""
        if self.has_joined:
            return self._run(pictures.find(key))
        if cached := self._recent.get(key) or self._cache.get(key):
            return cached
        stored = pictures.find_stored(key)
        with torch.no_grad():
            features = self._run(stored or pictures.find(key))
        if stored:
            self._cache.put(key, features)
        else:  # a prompt's image leaves nothing on the disk
            self._recent = dict([*self._recent.items(), (key, features)][-_RECENT:])
        return features

    @cached_property
    def _cache(self) -> FeatureCache:
        source, compute = self._source, self._compute
        how = (compute.device.type, compute.precision, transformers.__version__)
        return FeatureCache(source.name, source.revision(), self._processor.identity, how)

    @cached_property
    def _shell(self) -> Any:
        """The whole model, with weights in just its vision tower, and a decoder that stops it."""
        compute, is_trained = self._compute, self._learns and self.has_joined
        shell: Any = build_skeleton(
            self._source.config, torch.float32 if is_trained else compute.dtype
        )
        fill_buffers(shell, compute.device)
        own = {m for tower in structure.vision_towers(shell).values() for m in tower.modules()}
        for prefix, module in shell.named_modules():
            if isinstance(module, nn.Embedding) and module not in own:
                vars(module)["forward"] = partial(_zeros, module.embedding_dim, compute.dtype)
            for name, like in list(module.named_parameters(recurse=False)):
                weight = like.new_empty(0, device=compute.device)
                if module in own:
                    weight = self._weights.read(f"{prefix}.{name}")
                    weight = weight.to(compute.device, like.dtype, copy=True).contiguous()
                module.register_parameter(name, nn.Parameter(weight, requires_grad=False))
            for name, buffer in (
                module.named_buffers(prefix, recurse=False) if module in own else ()
            ):
                if name in self._weights:
                    buffer.copy_(self._weights.read(name))
        kernels.engage(shell, compute)
        vars(structure.decoder_of(shell))["forward"] = _stop
        return shell

    def _run(self, picture: Picture) -> Features:
        shell, inputs = self._shell, self._processor.process(picture).inputs
        ids, taken = inputs["input_ids"][0], inspect.signature(shell.forward).parameters
        sent = {n: x.to(self._compute.device) for n, x in inputs.items() if n in taken}
        try:
            with quietly(), self._compute.autocast():
                shell(**sent, use_cache=False)
        except _ReachedTheDecoder as reached:
            return _features(ids, ids == shell.config.image_token_id, reached.inputs)
        raise ModelError(f"{self._source.name} never called its decoder.", "Upgrade tunesmith.")


def tower_of(model: nn.Module) -> Tower:
    """The tower that `Placement` has set beside a model."""
    if isinstance(tower := vars(model).get("tower"), Tower):
        return tower
    raise ModelError("This model reads no images.", "Use the model that the data was prepared for.")


def _features(ids: Tensor, is_embedded: Tensor, given: dict[str, Any]) -> Features:
    embedded = given["inputs_embeds"][0, is_embedded]
    deeper = [x.to(embedded.dtype) for x in given.get("deepstack_visual_embeds") or ()]
    positions = given.get("position_ids")
    positions = torch.arange(len(ids)) if positions is None else positions.cpu()
    first, masks = int(is_embedded.int().argmax()), given.get("attention_mask")

    def is_two_way(kind: str) -> bool:
        mask = masks.get(kind) if isinstance(masks, dict) else None
        if mask is None or is_embedded.sum() < 2:
            return False
        ahead = mask[0, 0, first, first + 1]
        return bool(ahead if mask.dtype == torch.bool else ahead == 0)

    return Features(
        ids,
        is_embedded,
        torch.stack([embedded, *deeper]),
        positions.reshape(-1, len(ids))[-3:],
        torch.tensor([is_two_way("full_attention"), is_two_way("sliding_attention")]),
    )


def _zeros(width: int, dtype: torch.dtype, ids: Tensor) -> Tensor:
    return ids.new_zeros(*ids.shape, width, dtype=dtype)


def _stop(**inputs: Any) -> NoReturn:
    raise _ReachedTheDecoder(inputs)


def _checkpointed(forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """A tower sees many patches for each token, so its layers never keep their activations."""
    if not torch.is_grad_enabled():
        return forward(*args, **kwargs)
    return checkpoint(forward, *args, use_reentrant=False, preserve_rng_state=False, **kwargs)
