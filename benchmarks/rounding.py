"""How far each precision moves a real model's gradient from that of stock transformers in fp32."""

import argparse
from pathlib import Path

import numpy as np
import torch
import transformers
from speed import MODEL
from workloads import read_chats

from tunesmith.backends.devices import choose_compute
from tunesmith.config import MemoryOptions
from tunesmith.models.forward.probe import choose_forward
from tunesmith.models.forward.rehearsal import Recipe
from tunesmith.models.targets import find_target
from tunesmith.models.weights.placement import Placement
from tunesmith.ops.pack import Pack
from tunesmith.ops.sequence import TokenSequence


def gradient(model: torch.nn.Module) -> torch.Tensor:
    return torch.cat([weight.grad.flatten() for weight in model.parameters()]).double()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    chats = [row["prompt"] + row["completion"] for row in read_chats(parser.parse_args().data)[:2]]
    rows = transformers.AutoTokenizer.from_pretrained(MODEL).apply_chat_template(chats)["input_ids"]
    stock = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    for ids in map(torch.tensor, rows):
        (stock(ids[None], labels=ids[None]).loss * (len(ids) - 1)).backward()
    expected, base = gradient(stock), find_target(MODEL).base
    pack = Pack.of(
        [TokenSequence(np.array(ids, np.int32), np.ones(len(ids), bool)) for ids in rows]
    )
    for precision in ("fp32", "int16", "bf16"):
        compute = choose_compute("cpu", precision, None)
        placement = Placement(base, compute, learns=True)
        forward = choose_forward(base.config, compute, "auto", Recipe())(placement.model, compute)
        placement.apply(MemoryOptions(), len(pack.ids))
        forward(pack).cross_entropy().backward()
        error = (gradient(placement.model) - expected).norm() / expected.norm()
        print(f"{precision}: {error:.3%}")


if __name__ == "__main__":
    main()
