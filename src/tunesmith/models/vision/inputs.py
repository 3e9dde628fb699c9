"""The decoder's inputs for a pack with images: ids, embeddings, positions and attention."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from tunesmith.errors import ModelError
from tunesmith.models.vision.tower import Features, Tower
from tunesmith.ops.attention import AttentionKernel, AttentionSpec, attend_both_ways
from tunesmith.ops.device import send
from tunesmith.ops.pack import Pack
from tunesmith.ops.sequence import images_in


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
        for segment, lineage in zip(host.segments, host.lineage.split(host.lengths), strict=True):
            places, offset = torch.arange(len(lineage)).repeat(3, 1), 0
            for key, start, stop in images_in(host.ids[lineage].numpy()):
                image = _checked(features_of(key), stop - start)
                shortened = int(image.positions.max()) + 1 - (stop - start)
                places[:, start:stop] = image.positions + start + offset
                places[:, stop:] += shortened
                offset += shortened
                if start >= segment.inherited:
                    ids[lineage[start:stop]] = image.ids.masked_fill(image.is_embedded, padding)
                    own.append((image, lineage[start:stop][image.is_embedded]))
                    blocks += [(lineage[: start + b], b - a) for a, b in _two_way_runs(image)]
            positions[:, lineage] = places
            offsets.append(offset)

        first, device = own[0][0], pack.ids.device
        indices = [ids, positions[: len(first.positions)].flatten(), torch.cat([r for _, r in own])]
        ids, positions, rows, *keys = send([*indices, *(rows for rows, _ in blocks)], device)
        return cls(
            ids,
            positions.view(-1, len(ids)),
            offsets,
            rows,
            torch.cat([image.embeddings.to(device) for image, _ in own], 1),
            [(rows, count) for rows, (_, count) in zip(keys, blocks, strict=True)],
            first.is_two_way.tolist(),
        )

    def for_decoder(self, causal: AttentionKernel) -> dict[str, Any]:
        """The decoder's arguments that differ from those for text. Call it within `embedded`."""

        def attend(q: Tensor, k: Tensor, v: Tensor, pack: Pack, spec: AttentionSpec) -> Tensor:
            if self.is_two_way[spec.window is not None]:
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
    """The start and the end of each run of the tower's tokens, if those see each other."""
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
