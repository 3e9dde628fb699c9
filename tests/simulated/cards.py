"""The devices that can be simulated."""

from dataclasses import dataclass

GIB = 2**30


@dataclass(frozen=True, slots=True)
class Card:
    """A device, as torch would describe it."""

    kind: str  # cuda or mps
    name: str
    memory: int  # the bytes that a process can allocate
    capability: tuple[int, int] = (0, 0)
    multiprocessors: int = 0
    memory_clock_khz: int = 0
    memory_bus_bits: int = 0

    @property
    def is_ampere_or_newer(self) -> bool:
        """Whether it has flash attention, and attention kernels for bf16."""
        return self.capability >= (8, 0)


CARDS = {
    "h100": Card("cuda", "Simulated H100", 79 * GIB, (9, 0), 132, 2_619_000, 5120),
    "t4": Card("cuda", "Simulated T4", 29 * GIB // 2, (7, 5), 40, 5_001_000, 256),
    "m1": Card("mps", "Simulated M1", 32 * GIB // 3),
}
