"""Images in the forward pass: the vision tower, its cached output, and the decoder's inputs.

No family's code is copied. The model's own forward pass runs on one image as far as the decoder. It
places the tower's output, counts positions and makes the masks, and the decoder's inputs are kept.
"""

import inspect
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cache, cached_property, partial
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

import numpy as np
import torch
import torch.nn.functional as F
import transformers
from safetensors import SafetensorError
from safetensors.torch import load, save
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers.activations import ACT2FN
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

from tunesmith import storage
from tunesmith.backends.cpu import kernels
from tunesmith.backends.devices import Compute
from tunesmith.backends.kernels import choose_kernels
from tunesmith.cpu_kernels import MOST_HEAD_DIM
from tunesmith.errors import ModelError
from tunesmith.models import layers, structure
from tunesmith.models.build import build_skeleton, fill_buffers, quietly
from tunesmith.models.forward.base import sizes_of
from tunesmith.models.sources import ModelSource
from tunesmith.models.weights.files import WeightSource
from tunesmith.ops.attention import AttentionKernel, AttentionSpec, attend_both_ways
from tunesmith.ops.device import send
from tunesmith.ops.pack import Pack
from tunesmith.ops.sequence import images_in
from tunesmith.vision import pictures
from tunesmith.vision.pictures import Picture
from tunesmith.vision.processor import Processor

_RECENT = 4  # images of prompts, so that a chat's next turn does not run the tower again
FORMAT = 1  # of the cache
_KEPT_FREE = 0.1  # of the disk, which checkpoints need more than the cache does
_ATTENTION = "tunesmith_tower"


class Features(NamedTuple):
    """All that the decoder needs of one image. Only `embeddings` may be on a device."""

    ids: Tensor  # [tokens] as the processor gives them, with the marks between tiles
    is_embedded: Tensor  # [tokens] whether the tower's output takes the token's place
    embeddings: Tensor  # [layers, embedded, width] for the input, and then for Qwen's DeepStack
    positions: Tensor  # [axes, tokens] from the image's start; M-RoPE has three axes
    is_two_way: Tensor  # [2] whether full and sliding attention see the rest of the image


class _ReachedTheDecoder(Exception):  # noqa: N818 (it is no error)
    """Ends a forward pass early. Its argument is the decoder's inputs."""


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
            structure.assign(model, name, tower.requires_grad_(self._learns))
            for stack in (m for m in tower.modules() if isinstance(m, nn.ModuleList)):
                for block in stack:
                    vars(block)["forward"] = partial(_checkpointed, block.forward)

    def features(self, key: int) -> Features:
        """The features of the picture with this key."""
        if self.has_joined:
            return self._run(pictures.find(key))
        if key in self._recent:
            return self._recent[key]
        path = self._cache / f"{key:015x}.safetensors"
        with suppress(OSError, SafetensorError, TypeError):  # missing or damaged
            return Features(**load(path.read_bytes()))
        stored = pictures.find_stored(key)
        with torch.no_grad():
            features = self._run(stored or pictures.find(key))
        if stored:
            _keep_if_room(features, path)
        else:  # a prompt's image leaves nothing on the disk
            self._recent = dict([*self._recent.items(), (key, features)][-_RECENT:])
        return features

    @cached_property
    def _cache(self) -> Path:
        """The folder that keeps the frozen tower's output, across epochs and runs."""
        source, compute = self._source, self._compute
        how = (compute.device.type, compute.precision, transformers.__version__)
        identity = (source.name, source.revision(), self._processor.identity, how)
        folder = storage.private_cache("tokens") / f"images-{storage.digest(FORMAT, identity)}"
        with suppress(OSError):
            folder.mkdir(parents=True, exist_ok=True)
            folder.touch()  # marks it as used, since old caches are removed
        return folder

    @cached_property
    def _shell(self) -> Any:
        """The whole model, with weights only in its vision tower, and a decoder that raises."""
        compute, is_trained = self._compute, self._learns and self.has_joined
        shell = build_skeleton(self._source.config, torch.float32 if is_trained else compute.dtype)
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
            for name, buffer in module.named_buffers(prefix, recurse=False):
                if module in own and name in self._weights:
                    buffer.copy_(self._weights.read(name))
        _use_cpu_kernels(shell, compute)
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
            return _features(ids, ids == shell.config.image_token_id, reached.args[0])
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


def _keep_if_room(features: Features, path: Path) -> None:
    with suppress(OSError):
        disk = shutil.disk_usage(path.parent)
        if disk.free > min(_KEPT_FREE * disk.total, 2**35):
            tensors = {name: x.cpu().contiguous() for name, x in features._asdict().items()}
            with storage.staged_files(path.parent, [path.name]) as staging:
                (staging / path.name).write_bytes(save(tensors))


def _zeros(width: int, dtype: torch.dtype, ids: Tensor) -> Tensor:
    return ids.new_zeros(*ids.shape, width, dtype=dtype)


def _stop(**inputs: Any) -> NoReturn:
    raise _ReachedTheDecoder(inputs)


def _checkpointed(forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """A tower sees many patches for each token, so its layers never keep their activations."""
    if not torch.is_grad_enabled():
        return forward(*args, **kwargs)
    return checkpoint(forward, *args, use_reentrant=False, preserve_rng_state=False, **kwargs)


def _use_cpu_kernels(model: Any, compute: Compute) -> None:
    """Put the tower on our kernels. In torch, attention and GELU take half of SmolVLM's time."""
    for name in structure.vision_layers(model) if compute.matmul != "torch" else ():
        layers.swap_linear(model, name, compute.multiply)
    sizes = sizes_of(model.config.text_config)
    chosen = choose_kernels(compute.backend, compute.dtype, sizes).names
    if chosen.get("attention") == "Numba":
        transformers.AttentionInterface.register(_ATTENTION, _attention)
        transformers.AttentionMaskInterface.register(_ATTENTION, sdpa_mask)
        with quietly():
            model.set_attn_implementation({"vision_config": _ATTENTION})
    if chosen.get("gate") == "Numba":
        kind = type(ACT2FN["gelu_pytorch_tanh"])
        for tower in structure.vision_towers(model).values():
            for module in (m for m in tower.modules() if type(m) is kind):
                vars(module)["forward"] = _gelu


def _attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    **options: Any,
) -> tuple[Tensor, None]:
    """An attention function for transformers, on [images, heads, patches, head_dim]."""
    if attention_mask is not None or key.shape[-1] > MOST_HEAD_DIM:
        return sdpa_attention_forward(module, query, key, value, attention_mask, **options)[0], None
    q, k, v = (x.transpose(1, 2).to(value.dtype) for x in (query, key, value))
    return kernels.attend_both_ways(q, k, v, options.get("scaling") or q.shape[-1] ** -0.5), None


def _gelu(x: Tensor) -> Tensor:
    has_gradient = x.requires_grad and torch.is_grad_enabled()
    return F.gelu(x, approximate="tanh") if has_gradient else kernels.gelu_tanh(x)


@dataclass(frozen=True, slots=True)
class ImageInputs:
    """What takes the place of a pack's own ids and positions. An inherited image is there once."""

    ids: Tensor  # [tokens] with the model's marks around each image, and padding within it
    positions: Tensor  # [axes, tokens]
    offsets: list[int]  # for each sequence, its next token's position less its length
    rows: Tensor  # [embedded] ascending
    embeddings: Tensor  # [layers, embedded, width]
    blocks: list[tuple[Tensor, int]]  # as `attend_both_ways` takes them
    is_two_way: list[bool]  # in full and in sliding attention

    @classmethod
    def of(cls, pack: Pack, tower: Tower, padding: int) -> "ImageInputs":
        """Run the tower on a pack's images, or take their features from its cache."""
        host, features_of = pack.on_host, cache(tower.features)
        ids, positions = host.ids.clone(), host.positions.repeat(3, 1)
        own: list[tuple[Features, Tensor]] = []
        blocks, offsets = [], []
        lineages = host.lineage.split(host.lengths)
        for segment, sequence, lineage in zip(host.segments, host.sequences, lineages, strict=True):
            places, offset = torch.arange(len(lineage)).repeat(3, 1), 0
            for key, start, stop in images_in(sequence.ids[: len(lineage)]):
                image = _checked(features_of(key), stop - start)
                shortened = int(image.positions.max()) + 1 - (stop - start)
                places[:, start:stop] = image.positions + start + offset
                places[:, stop:] += shortened
                offset += shortened
                if start >= segment.inherited:
                    ids[lineage[start:stop]] = image.ids.masked_fill(image.is_embedded, padding)
                    own.append((image, lineage[start:stop][image.is_embedded]))
                    blocks += [(lineage[: start + b], b - a) for a, b in _two_way_runs(image)]
            positions[:, lineage[segment.inherited :]] = places[:, segment.inherited :]
            offsets.append(offset)

        # All of the images may be in the KV cache, so the last one is there only for its shapes.
        device, embeddings = pack.ids.device, [one.embeddings for one, _ in own]
        rows = torch.cat([ids[:0], *(rows for _, rows in own)])
        indices = [ids, positions[: len(image.positions)].flatten(), rows]
        ids, positions, rows, *keys = send([*indices, *(rows for rows, _ in blocks)], device)
        return cls(
            ids,
            positions.view(-1, len(ids)),
            offsets,
            rows,
            torch.cat([x.to(device) for x in embeddings or [image.embeddings[:, :0]]], 1),
            [(rows, count) for rows, (_, count) in zip(keys, blocks, strict=True)],
            image.is_two_way.tolist(),
        )

    def for_decoder(self, causal: AttentionKernel) -> dict[str, Any]:
        """The decoder's arguments that differ from those for text. Call it within `embedded`."""

        def attend(q: Tensor, k: Tensor, v: Tensor, pack: Pack, spec: AttentionSpec) -> Tensor:
            if self.blocks and self.is_two_way[spec.window is not None]:
                return attend_both_ways(causal, self.blocks, q, k, v, pack, spec)
            return causal(q, k, v, pack, spec)

        positions = self.positions[:, None] if len(self.positions) > 1 else self.positions
        inputs = {
            "input_ids": self.ids[None],
            "position_ids": positions,
            "attention_kernel": attend,
        }
        if len(self.embeddings) == 1:
            return inputs
        mask = torch.zeros_like(self.ids, dtype=torch.bool).index_fill_(0, self.rows, True)
        deeper = list(self.embeddings[1:])
        return inputs | {"visual_pos_masks": mask[None], "deepstack_visual_embeds": deeper}

    @contextmanager
    def embedded(self, table: nn.Module) -> Iterator[None]:
        """Within the block, the input embeddings give the tower's output in the images' rows."""

        def with_images(module: nn.Module, inputs: object, output: Tensor) -> Tensor:
            return output.index_copy(1, self.rows, self.embeddings[:1].to(output.dtype))

        with table.register_forward_hook(with_images):
            yield


def _two_way_runs(image: Features) -> list[list[int]]:
    """The start and the end of each run of the tower's tokens, if they attend both ways."""
    if not image.is_two_way.any():
        return []
    edges = np.flatnonzero(np.diff(image.is_embedded.numpy(), prepend=False, append=False))
    return list(edges.reshape(-1, 2).tolist())


def _checked(image: Features, tokens: int) -> Features:
    if len(image.ids) != tokens:
        raise ModelError(
            f"This model makes {len(image.ids):,} tokens of an image, and the data has {tokens:,}.",
            "Prepare the data with this model. A teacher needs the same processor as its student.",
        )
    return image
