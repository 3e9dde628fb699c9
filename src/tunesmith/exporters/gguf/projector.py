"""SmolVLM's vision tower and projector, as the `mmproj` file that llama.cpp reads images with."""

from pathlib import Path
from typing import Any

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Kind

from tunesmith.errors import ExportError
from tunesmith.exporters.gguf import files
from tunesmith.exporters.gguf.tensors import FLOATS, Entry
from tunesmith.exporters.merging import plan_merge
from tunesmith.models import structure
from tunesmith.models.targets import Target
from tunesmith.vision.processor import Processor

MODEL_TYPES = ("idefics3", "smolvlm")
CONVERTER = "export it --to hf, and run llama.cpp's convert_hf_to_gguf.py --mmproj on that folder"


def entries_of(target: Target, skeleton: Any, kind: Kind) -> list[Entry]:
    """The tower's tensors, with any adapter merged in. They are never quantised."""
    table = gguf.get_tensor_name_map(
        gguf.MODEL_ARCH.MMPROJ, skeleton.config.vision_config.num_hidden_layers
    )
    towers, entries = tuple(f"{name}." for name in structure.vision_towers(skeleton)), []
    for merge in plan_merge(target, skeleton):
        parameter, shape = merge.stored.parameter, merge.stored.shape
        if parameter.startswith(towers):
            if not (name := table.get_name(parameter, (".weight", ".bias"))):
                raise ExportError(f"llama.cpp has no place for {parameter}.", "Export it --to hf.")
            is_a_matrix = len(shape) == 2 and "_embd" not in name
            own = (kind if kind in FLOATS else Kind.F16) if is_a_matrix else Kind.F32
            entries.append(Entry(name, parameter, shape, own, merge.blocks))
    return entries


def write(path: Path, config: Any, processor: Processor, entries: list[Entry]) -> None:
    """Write the file, and check that it reads back."""
    values = _values(config, processor)
    files.write(path, "clip", values, {}, entries)
    files.Written(path, values, entries)


def _values(config: Any, processor: Processor) -> dict[str, Any]:
    tower, stock = config.vision_config, processor.image_processor
    vision = {
        "projection_dim": config.text_config.hidden_size,
        "image_size": tower.image_size,
        "patch_size": tower.patch_size,
        "embedding_length": tower.hidden_size,
        "feed_forward_length": tower.intermediate_size,
        "block_count": tower.num_hidden_layers,
        "attention.head_count": tower.num_attention_heads,
        "attention.layer_norm_epsilon": float(tower.layer_norm_eps),
        "projector.scale_factor": config.scale_factor,
        "image_mean": np.array(stock.image_mean, np.float32).tolist(),
        "image_std": np.array(stock.image_std, np.float32).tolist(),
    }
    # Given this size, llama.cpp always cuts tiles, and would show an image of one tile twice.
    longest = processor.settings["size"]["longest_edge"]
    if stock.do_image_splitting and longest > tower.image_size:
        vision["preproc_image_size"] = longest
    return {
        "general.type": "mmproj",
        "clip.has_vision_encoder": True,
        "clip.projector_type": "idefics3",
        "clip.use_gelu": True,
        **{f"clip.vision.{key}": value for key, value in vision.items()},
    }
