"""The path for XLA. All but the first test need torch_xla, and take two simulated chips."""

import importlib.util
import os

import pytest
import torch

import tunesmith
from tests import tiny
from tunesmith.backends.devices import Compute, choose_compute
from tunesmith.backends.memory import CPU
from tunesmith.data.batching.packing import Packer
from tunesmith.errors import ConfigError
from tunesmith.models.forward import probe
from tunesmith.models.forward.xla import XlaForward
from tunesmith.ops.pack import Pack

OPTIONS = {"max_steps": 6, "eval_every": 3, "eval_fraction": 0.1, "precision": "fp32"}


@pytest.fixture
def compiles():
    """How many programs XLA has compiled."""
    if not importlib.util.find_spec("torch_xla"):
        pytest.skip("no torch_xla; `make test-xla` runs these")
    assert os.environ["TPU_SKIP_MDS_QUERY"]
    from torch_xla.debug import metrics

    return lambda: (metrics.metric_data("CompileTime") or [0])[0]


@pytest.mark.parametrize("family", sorted(tiny.FAMILIES.keys() - {"mixtral", "gpt_oss"}))
def test_a_grid_gives_stock_transformers_loss_and_scores(family):
    model, rows = tiny.random_model(family), tiny.sequences()
    expected = tiny.stock_loss(model, rows)
    path = XlaForward(model, Compute(CPU, "fp32"))
    packs = Packer(40, lanes=3).pack([(row,) for row in rows])
    total = sum(path(pack).cross_entropy() for pack in packs)
    torch.testing.assert_close(total / sum(len(pack.labels) for pack in packs), expected)

    (spread,) = Packer(1000, lanes=3).pack([(row,) for row in rows])
    whole = Pack(**{**{n: getattr(spread, n) for n in Pack.__slots__}, "lanes": ()})
    torch.testing.assert_close(path.scores(spread), path.scores(whole))


@pytest.mark.parametrize(
    "options", [{}, {"method": "full"}, {"recompute_layers": 1, "pack_tokens": 40}], ids=str
)
def test_xla_matches_the_cpu_and_compiles_a_few_times(train, llama, compiles, options):
    compute = choose_compute("xla", "fp32", None)
    probe.choose_forward(tiny.load_stock(llama).config, compute, "auto", probe.Recipe(lora=True))
    before = compiles()
    short = train("xla", **OPTIONS | options | {"device": "xla"})
    after = compiles()
    train("longer", **OPTIONS | options | {"device": "xla", "max_steps": 16, "seed": 1})
    assert after - before <= 15
    assert compiles() == after
    ours, theirs = map(tiny.metrics_of, (short.path, train("cpu", **OPTIONS | options).path))
    for a, b in zip(ours, theirs, strict=True):
        assert a == pytest.approx(b, rel=1e-4)
    assert "sharded over 2" in (short.path / "run.log").read_text()
    assert short.generate("Who?", max_new_tokens=3) is not None


def test_a_checkpoint_goes_between_xla_and_the_cpu(train, compiles, tmp_path):
    options = OPTIONS | {"method": "full", "checkpoint_every": 3}
    whole = train("whole", **options)
    for first, second in [("xla", "cpu"), ("cpu", "xla")]:
        folder = train(first, **options | {"device": first}).path
        (folder / "summary.json").unlink()
        (folder / "checkpoints" / "step-6" / "checkpoint.json").unlink()
        tiny.assert_close_runs(whole.path, tunesmith.resume(folder, device=second).path)
    with pytest.raises(ConfigError, match="--dropout does not work"):
        train(device="xla", dropout=0.1)
