"""The kernel table: for each operation, the implementation that is in use."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from tunesmith.ops.attention import AttentionKernel, attend
from tunesmith.ops.cross_entropy import CrossEntropyKernel, chunk_cross_entropy
from tunesmith.ops.delta_rule import DeltaRuleKernel, delta_rule
from tunesmith.ops.dropout import MaskKernel, keep_mask
from tunesmith.ops.gating import GateKernel
from tunesmith.ops.rope import RopeKernel, rotate
from tunesmith.ops.rowwise import NormKernel


@dataclass(frozen=True, slots=True)
class Kernels:
    """An implementation of each operation. The defaults are the references, in plain torch."""

    attention: AttentionKernel = attend
    rms_norm: NormKernel = field(default_factory=NormKernel)
    rope: RopeKernel = rotate
    gate: GateKernel = field(default_factory=GateKernel)
    cross_entropy: CrossEntropyKernel = chunk_cross_entropy
    keep_mask: MaskKernel = keep_mask
    delta_rule: DeltaRuleKernel = delta_rule
    names: Mapping[str, str] = field(default_factory=dict)  # of those that are not the reference

    def __str__(self) -> str:
        if by_c := [operation for operation, name in self.names.items() if name == "C"]:
            return f"C kernels for {', '.join(by_c)}"
        if not self.names:
            return "no fused kernels"
        attention = self.names.get("attention", "per-sequence")
        by_triton = [operation for operation, name in self.names.items() if name == "Triton"]
        rest = f"Triton kernels for {', '.join(by_triton)}" if by_triton else "no Triton kernels"
        linear = f", {self.names['delta_rule']}" if "delta_rule" in self.names else ""
        return f"{attention} attention{linear}, and {rest}"


REFERENCE = Kernels()
