"""What Llama 4 needs on the fast path: chunked attention, true positions, and routed experts.

In transformers its chunks are only in the mask, its layers without RoPE count positions from the
start of the input, and every expert runs on every token.
"""

from collections.abc import Callable, Iterator
from copy import copy
from dataclasses import dataclass, fields, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from tunesmith.models.structure import decoder_layers
from tunesmith.ops.attention import Places
from tunesmith.ops.device import send
from tunesmith.ops.experts import ExpertsKernel, Projections, Routes
from tunesmith.ops.indices import Spans
from tunesmith.ops.matmul import Matmul
from tunesmith.ops.pack import Pack


def llama4_forwards(
    model: Any, kernel: ExpertsKernel, matmul: Matmul
) -> Iterator[tuple[nn.Module, Callable[..., Any]]]:
    """Each module of a Llama 4 that needs another forward pass, with that pass."""
    config = model.config.get_text_config(decoder=True)
    layers: Any = decoder_layers(model) if config.model_type == "llama4_text" else ()
    for index, layer in enumerate(layers):
        is_chunked = config.layer_types[index] == "chunked_attention"
        chunk = config.attention_chunk_size if is_chunked else None
        yield layer.self_attn, partial(_attention, layer.self_attn, chunk)
        if layer.is_moe_layer:
            yield layer.feed_forward, partial(_experts, layer.feed_forward, kernel, matmul)


def _attention(module: Any, chunk: int | None, **keywords: Any) -> Any:
    """The module's own forward pass. Each chunk is made a sequence, which suits any kernel."""
    pack, kv_cache = keywords["pack"], keywords["kv_cache"]
    positions = pack.positions if pack else kv_cache.places.positions
    keywords["cache" if "cache" in keywords else "past_key_values"] = _Positions(positions)
    if chunk and pack and pack.spans.most_keys > chunk:
        if (name := ("chunks", chunk)) not in pack.masks:
            pack.masks[name] = _pack_in_chunks(pack, chunk)
        keywords["pack"] = pack.masks[name]
    elif chunk and not pack and kv_cache.places.width > chunk:
        keywords["kv_cache"] = view = copy(kv_cache)
        view.places = _places_in_chunks(kv_cache.places, chunk)
    return type(module).forward(module, **keywords)


@dataclass(frozen=True, slots=True)
class _Positions:
    """In the place of transformers' cache, whose length a layer adds to each token's index."""

    positions: Tensor  # [tokens]

    def get_seq_length(self, layer: int) -> Tensor:
        return self.positions - torch.arange(len(self.positions), device=self.positions.device)

    def update(self, key: Tensor, value: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        return key, value


def _pack_in_chunks(pack: Pack, size: int) -> Pack:
    """A copy whose `spans`, which are all that attention reads of it, are cut into chunks."""
    host, own, chunks = pack.on_host, [], []
    for segment, lineage in zip(host.segments, host.lineage.split(host.lengths), strict=True):
        for start in range(0, segment.length, size):
            chunks.append(lineage[start : start + size])
            own.append(max(0, len(chunks[-1]) - max(0, segment.inherited - start)))
    spans = Spans.of(own, chunks)
    names = [field.name for field in fields(spans) if field.type is Tensor]
    sent: Any = send([getattr(spans, name) for name in names], pack.ids.device)
    moved = replace(spans, **dict(zip(names, sent, strict=True)))
    return replace(pack, spans=moved, origin=replace(host, spans=spans), masks={})


def _places_in_chunks(places: Places, size: int) -> Places:
    """The same step, with a lane for each row that lists only the slots of its last chunk."""
    table, lanes, positions, _ = places
    within = positions % size
    columns = (positions - within)[:, None] + torch.arange(size, device=table.device)
    own = table[lanes[:, None], columns.clamp(max=table.shape[1] - 1)]
    return Places(own, torch.arange(len(own), device=table.device), within, size)


def _experts(
    module: Any, kernel: ExpertsKernel, matmul: Matmul, hidden_states: Tensor
) -> tuple[Tensor, Tensor]:
    """The router's score weighs an expert's input, where other families weigh its output."""
    x, experts = hidden_states.flatten(0, -2), module.experts
    scores, logits = module.router(x)
    chosen = logits.topk(module.top_k).indices
    routes = Routes.of(chosen, module.num_experts)
    weights = scores.gather(1, chosen).flatten().index_select(0, routes.choices)

    def project(rows: Tensor, stack: Tensor) -> Tensor:
        return kernel(rows, Projections(stack.mT), routes.groups, matmul)

    gate, up = project(routes.spread(x) * weights[:, None], experts.gate_up_proj).chunk(2, -1)
    routed = routes.collect(project(up * experts.act_fn(gate), experts.down_proj))
    return module.shared_expert(x) + routed, logits
