"""The matmul FLOPs that training on some rows cannot avoid, and the best rate for them here."""

import json
import sys
import timeit
from contextlib import nullcontext
from itertools import product
from pathlib import Path

import numpy as np
import torch

import tunesmith
from tunesmith.backends import BACKENDS, memory
from tunesmith.backends.devices import DTYPES
from tunesmith.memory import model_shape
from tunesmith.models.targets import find_target
from tunesmith.ops.matmul import prepared
from tunesmith.ops.pack import Pack
from tunesmith.ops.sequence import TokenSequence

SHAPES = {"cpu": [(1024, 576, 1536), (1024, 1024, 1024), (2048, 2048, 2048)]}
SHAPES["cuda"] = [(8192, 8192, 8192)]


def flops(model: str, data: str, settings: dict, tokens: Path) -> float:
    """A prefix that a step's examples share counts once. Writes the `tokens`, for a peer."""
    sizes = model_shape.ModelShape(find_target(model).base)
    found = tunesmith.inspect(model, data, limit=0, max_length=settings["max_length"]).examples
    tokens.write_text(json.dumps([[e.ids, e.trained] for e in found]))
    sequences = [TokenSequence(np.array(e.ids, np.int32), np.array(e.trained, bool)) for e in found]
    computed = trained = 0
    for start in range(0, len(sequences), size := settings["batch_size"]):
        pack = Pack.of(sorted(sequences[start : start + size], key=lambda s: s.ids.tobytes()))
        computed, trained = computed + len(pack.ids), trained + len(pack.labels)
    layers = sizes.depth * sizes.active
    if settings["method"] == "full":
        return 6 * layers * computed + 6 * sizes.head * trained
    return (4 * layers + 6 * settings["rank"] * sizes.adapter) * computed + 4 * sizes.head * trained


def best_rate(device: str) -> float:
    """Of any matmul in any precision. tunesmith's own gets operands that are already packed."""
    memory.keep_freed_pages()
    backend, rates = BACKENDS[device], []
    for precision, (rows, inputs, outputs) in product(
        filter(backend.is_native, DTYPES), SHAPES[device]
    ):
        x, weight = (torch.randn(n, inputs).to(device, DTYPES[precision]) for n in (rows, outputs))
        for name in backend.working_matmuls(precision):
            matmul = backend.matmul(name, precision)
            names = {"matmul": matmul, "x": prepared(matmul, x), "weight": weight}
            with matmul.keeping_packed([weight], 2**30) if name == "native" else nullcontext():
                taken = timeit.repeat(
                    "matmul(x, weight, None)[0, 0].item()", number=1, repeat=10, globals=names
                )
            rates.append(2 * rows * inputs * outputs / min(taken))
    return max(rates)


if __name__ == "__main__":
    chosen = json.loads(Path(sys.argv[3]).read_text())
    rate = best_rate(chosen["device"])
    print(json.dumps({"flops": flops(*sys.argv[1:3], chosen, Path(sys.argv[4])), "rate": rate}))
