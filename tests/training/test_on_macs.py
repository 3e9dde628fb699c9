"""Training on a Mac, which compiles each operation for each new shape, and so pads its packs."""

import numpy as np
import pytest
import torch
from torch.nn import functional as F

from tests import tiny
from tests.objectives import peers
from tests.simulated.counts import counted
from tunesmith.backends import BACKENDS
from tunesmith.backends.devices import Compute, choose_compute
from tunesmith.backends.kernels import choose_kernels
from tunesmith.models.forward.base import PlainForward
from tunesmith.models.forward.packed import PackedForward
from tunesmith.ops.experts import Groups, Projections, one_by_one
from tunesmith.ops.kernels import Sizes
from tunesmith.ops.pack import Pack
from tunesmith.ops.quantized import Nf4, bitsandbytes
from tunesmith.training.step import TrainStep

MPS = BACKENDS["mps"]


@pytest.fixture
def mac(accelerator):
    return accelerator if accelerator == "mps" else pytest.skip("only a Mac pads its packs")


def test_padding_takes_few_sizes_and_wastes_little():
    sizes = {count: MPS.padded_size(count) for count in range(1, 2**14)}
    assert all(0 <= size - count <= max(127, count // 4) for count, size in sizes.items())
    assert len({size for size in sizes.values() if size <= 2048}) == 12
    assert all(MPS.padded_size(size) == size for size in sizes.values())
    assert BACKENDS["cuda"].padded_size(7) == 7


def results_of(forward, packs):
    """All that an objective can ask of the outputs, and the gradient of their sum."""
    found = []
    for pack in packs:
        pack = pack.to(forward.compute.device)
        outputs = forward(pack)
        cooler, weights = outputs.tempered(0.5), pack.at_targets([len(s) for s in pack.sequences])
        teacher = cooler.top_k(5, tiny.VOCABULARY)
        student = outputs.top_k(teacher.ids, tiny.VOCABULARY)
        losses = [
            outputs.cross_entropy() + outputs.router_loss(),
            outputs.cross_entropy(weights) / 30,
            pack.sum_by_sequence(outputs.logprobs()).square().sum() / 100,
            outputs.kl(teacher),
            teacher.kl_to(student).sum(),
        ]
        torch.stack(losses).sum().backward()
        logprobs, likeliest = outputs.scores()
        found.append(torch.stack([*losses, logprobs.sum(), likeliest.sum().float()]).detach())
    gradients = [p.grad.cpu().flatten() for p in forward.model.parameters() if p.grad is not None]
    return sum(found), torch.cat(gradients)


@pytest.mark.parametrize(
    ("kind", "family", "changes"),
    [
        (PackedForward, "gpt_oss", {}),
        (PackedForward, "lfm2", tiny.HYBRID),
        (PlainForward, "mixtral", {}),
    ],
)
def test_a_padded_pack_gives_what_stock_transformers_gives(mac, kind, family, changes):
    alone = [Pack.of([sequence]) for sequence in tiny.sequences()]
    stock = PlainForward(tiny.random_model(family, **changes), Compute(torch.device("cpu"), "fp32"))
    forward = kind(tiny.random_model(family, **changes).to(mac), choose_compute(mac, "fp32", None))
    packs = alone if kind is PlainForward else [Pack.of(tiny.sequences())]
    assert len(packs[0].to(forward.compute.device).ids) == 128 > len(packs[0].ids)

    (losses, gradient), (expected, theirs) = results_of(forward, packs), results_of(stock, alone)
    torch.testing.assert_close(losses, expected, rtol=1e-4, atol=0)
    assert (gradient - theirs).norm() < 1e-4 * theirs.norm()


def test_scoring_and_every_loss_take_the_same_shapes_for_other_lengths(card, mac):
    forward = PackedForward(tiny.random_model("gemma2").to(mac), choose_compute(mac, "fp32", None))
    shapes = []
    for count in (6, 2, 5):
        with counted() as counts:
            results_of(forward, [Pack.of(tiny.sequences()[:count])])
        shapes.append(counts.graphs)
    assert shapes[2] <= shapes[0] | shapes[1]


def compiled_in(counts, but):
    """The operations with their shapes, but for some that MPS has one Metal kernel for."""
    return {graph for graph in counts.graphs if graph[0] not in but}


def anchored(count):
    return [row | {"anchor": n % 2 == 0} for n, row in enumerate(tiny.questions(count))]


RUNS = {
    "sft": (anchored, {"dropout": 0.1}),
    "qlora": (tiny.questions, {"quantize": "nf4", "recompute_layers": 1}),
    "full": (tiny.questions, {"method": "full", "learning_rate": 1e-4}),
    "dpo": (peers.pairs, {}),
    "kto": (peers.labelled, {}),
    "distill": (tiny.questions, {}),
    "grpo": (peers.prompts, {"reward": peers.letters, "generations": 2, "max_new_tokens": 3}),
}


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.slow] * (name != "sft")) for name in RUNS]
)
def test_steps_of_varied_lengths_bring_no_new_shapes(
    card, mac, train, unproved, tmp_path, monkeypatch, name
):
    rows, options = RUNS[name]
    options = {"rows": rows(16), "batch_size": 2, "max_steps": 8, "eval_fraction": 0} | options
    options["epsilon"] = 1e-3  # or Adam would blow up the rounding in a gradient that is nearly 0
    if name == "distill":
        options["teacher"] = tiny.save_model(tmp_path / "teacher", "qwen2")
    monkeypatch.setenv("TUNESMITH_KERNELS", "reference")
    on_cpu = train("cpu", matmul="torch", **options)
    shapes, sizes, run = [], set(), TrainStep.run

    def counted_run(self, batch):
        with counted() as counts:
            record = run(self, batch)
        # The size of GRPO's KV cache follows its prompts.
        shapes.append(compiled_in(counts, but={"index", "index_put_"} if name == "grpo" else ()))
        sizes.add((record.computed_tokens, record.trained_tokens))
        return record

    monkeypatch.setattr(TrainStep, "run", counted_run)
    on_mac = train("mac", device=mac, **options)
    assert len(sizes) >= 4
    new = set().union(*shapes[4:]) - set().union(*shapes[:4])
    assert not new
    losses = ([row["loss"] for row in tiny.metrics_of(r.path)] for r in (on_mac, on_cpu))
    assert next(losses) == pytest.approx(next(losses), rel=2e-3, abs=1e-5)


def test_a_step_in_bf16_has_fused_blocks_and_saves_no_scores(card, mac, train, unproved, tmp_path):
    model = tiny.save_model(tmp_path / "bf16", dtype=torch.bfloat16, max_position_embeddings=1024)
    saved, nodes = [], set()

    def save(tensor):
        saved.append(tensor.shape)
        nodes.update(type(x.grad_fn).__name__ for x in (tensor, tensor._base) if x is not None)
        return tensor

    rows = [{"text": " ".join(map(str, np.random.default_rng(0).integers(0, 99, 250)))}]
    with torch.autograd.graph.saved_tensors_hooks(save, lambda tensor: tensor):
        run = train(model=model, rows=rows, device=mac, max_steps=1, batch_size=1, eval_fraction=0)
    tokens = MPS.padded_size(run.summary.tokens)
    assert tokens >= 512
    assert "precision: bf16" in (run.path / "config.yaml").read_text()
    assert {"_RopeBackward", "_RmsNormBackward"} <= nodes
    assert not {"SiluBackward0", "RsqrtBackward0"} & nodes
    assert any(tokens in shape for shape in saved)
    assert not [
        shape
        for shape in saved
        if sum(size > 64 for size in shape) > 1 and tiny.VOCABULARY not in shape
    ]


def test_experts_take_few_shapes_however_their_rows_are_divided(card, mac):
    torch.manual_seed(0)
    kernel = choose_kernels(MPS, torch.float32, Sizes(8, 8, 1, 1, 8, 8, 8, experts=(16, 8))).experts
    leaves = [torch.randn(shape).requires_grad_() for shape in [(512, 8), (16, 2, 8), (16, 8, 2)]]
    weight, shapes = torch.randn(16, 8, 8), []

    def results(kernel, chosen, device):
        x, a, b = (leaf.to(device) for leaf in leaves)
        layers = Projections(weight.to(device), None, a, b, 0.5)
        output = kernel(x, layers, Groups(chosen.to(device), 16), F.linear).cpu()
        return output, *torch.autograd.grad(output.square().sum(), leaves)

    for _ in range(12):
        chosen = torch.multinomial(torch.arange(16.0), 512, replacement=True).sort().values
        with counted() as counts:
            ours = results(kernel, chosen, mac)
        torch.testing.assert_close(ours, results(one_by_one, chosen, "cpu"), rtol=1e-4, atol=1e-2)
        shapes.append(compiled_in(counts, but={"cat"}))
    assert not set().union(*shapes[8:]) - set().union(*shapes[:8])


def test_bitsandbytes_compiles_its_nf4_kernel_for_every_shape(monkeypatch):
    """Its code for MPS, on the CPU, with a compiler that only counts."""
    from bitsandbytes.backends.default.ops import _dequantize_4bit_compute

    graphs = []
    compiled = torch.compile(
        _dequantize_4bit_compute.__wrapped__,
        dynamic=False,
        backend=lambda graph, _: graphs.append(graph) or graph,
    )
    monkeypatch.setattr(
        bitsandbytes().functional,
        "dequantize_4bit",
        lambda x, s: compiled(x.flatten(), s.absmax, s.code, s.blocksize, s.shape, s.dtype),
    )
    monkeypatch.setattr(BACKENDS["cpu"], "pads_packs", True)
    for rows in range(2, 12):
        Nf4.of(torch.ones(rows, 64)).dense()
    torch.compiler.reset()
    assert len(graphs) == 10


@pytest.mark.parametrize("kind", [PackedForward, PlainForward])
def test_no_matmul_sums_over_a_whole_vocabulary(card, mac, kind):
    """An M1 or M2 gets a sum of 32,767 terms or more wrong, and says nothing."""
    stock, model = (tiny.random_model("llama", vocab_size=40_000) for _ in range(2))
    sequence, compute = tiny.sequence(range(20)), choose_compute(mac, "fp32", None)
    tiny.stock_loss(stock, [sequence]).backward()
    with counted() as counts:
        outputs = kind(model.to(mac), compute)(Pack.of([sequence]).to(compute.device))
        (outputs.cross_entropy() / sequence.targets).backward()
    for ours, theirs in zip(model.parameters(), stock.parameters(), strict=True):
        torch.testing.assert_close(ours.grad.cpu(), theirs.grad, rtol=1e-3, atol=1e-4)
    terms = [operands[-1][1] for name, *operands in counts.graphs if name in ("mm", "addmm_")]
    assert 2**14 < max(terms) < 2**15 - 1
