"""The sizes of a vision tower, and what it takes to run on an image."""

from dataclasses import dataclass
from typing import Any

from tunesmith.models import structure
from tunesmith.vision.families import family_of


@dataclass(frozen=True, slots=True)
class VisionShape:
    """A vision tower's dimensions, its projector included. A model with none has zeros."""

    parameters: int = 0
    adapter: int = 0  # LoRA's parameters on its linear layers, at rank 1
    depth: int = 0
    width: int = 0
    inner: int = 0
    patches: int = 0  # that it reads for each token that the decoder gets
    pixels: int = 0  # values in a patch

    @classmethod
    def of(cls, skeleton: Any) -> "VisionShape":
        """The shape of a model's tower, before that is dropped."""
        if not (family := family_of(skeleton.config)):
            return cls()
        config, towers = skeleton.config.vision_config, structure.vision_towers(skeleton).values()
        return cls(
            parameters=sum(p.numel() for tower in towers for p in tower.parameters()),
            adapter=sum(
                sum(structure.shape_of(m)) for m in structure.vision_layers(skeleton).values()
            ),
            depth=structure.largest(config, "num_hidden_layers", "depth"),
            width=config.hidden_size,
            inner=config.intermediate_size,
            patches=family.patches_per_token(skeleton.config),
            pixels=3 * config.patch_size**2,
        )

    def working_values(self, tokens: int) -> int:
        """The values that are alive at once, while an image of `tokens` goes through a layer."""
        return tokens * self.patches * (2 * self.inner + 6 * self.width + 3 * self.pixels)

    def kept_values(self, tokens: int) -> int:
        """The values that a tower in training keeps for images of `tokens`: its layers' inputs."""
        return tokens * self.patches * ((self.depth + 3) * self.width + self.pixels)

    def flops(self, tokens: float) -> float:
        """The FLOPs of a forward pass on images of `tokens`."""
        return 2 * self.parameters * self.patches * tokens
