"""Every forward's Outputs against plain torch on the logits of stock transformers."""

import pytest
import torch
from torch.distributions import Categorical, kl_divergence

from tests import tiny
from tunesmith.backends.devices import Compute
from tunesmith.backends.memory import CPU
from tunesmith.data.batching.packing import Packer
from tunesmith.models.forward.base import PlainForward
from tunesmith.models.forward.packed import PackedForward
from tunesmith.models.forward.xla import XlaForward

PACKERS = {PackedForward: Packer(60), PlainForward: Packer(0), XlaForward: Packer(60, lanes=2)}
ROWS = tiny.sequences()

pytestmark = pytest.mark.parametrize("kind", PACKERS, ids=lambda kind: kind.name)


def stock(model, rows=ROWS):
    """The distribution at each target, and its label."""
    ids = [torch.tensor(row.ids).long() for row in rows]
    kept = [torch.tensor(row.trained[1:]) for row in rows]
    logits = [model(x[None]).logits[0, :-1][keep] for x, keep in zip(ids, kept, strict=True)]
    labels = [x[1:][keep] for x, keep in zip(ids, kept, strict=True)]
    return Categorical(logits=torch.cat(logits)), torch.cat(labels)


def check(kind, our_loss, their_loss):
    ours, theirs = tiny.random_model("gemma2"), tiny.random_model("gemma2")
    forward, packs = kind(ours, Compute(CPU, "fp32")), PACKERS[kind].pack([(r,) for r in ROWS])
    losses = sum(our_loss(forward(pack), pack) for pack in packs), their_loss(theirs)
    torch.testing.assert_close(*losses, rtol=1e-4, atol=1e-4)
    found, wanted = (
        torch.cat([g.flatten() for g in torch.autograd.grad(loss, list(model.parameters()))])
        for loss, model in zip(losses, (ours, theirs), strict=True)
    )
    assert (found - wanted).norm() < 1e-4 * wanted.norm()


def test_cross_entropy_takes_a_weight_for_each_target(kind):
    def expected(model):
        chances, labels = stock(model)
        return -(chances.log_prob(labels) * (labels % 4 - 1)).sum()

    check(kind, lambda outputs, pack: outputs.cross_entropy(pack.labels % 4 - 1.0), expected)


def test_logprobs_follow_the_labels_and_have_a_gradient(kind):
    def expected(model):
        chances, labels = stock(model)
        return (chances.log_prob(labels).square() * labels).sum() / 1000

    def found(outputs, pack):
        return (outputs.logprobs().square() * pack.labels).sum() / 1000

    check(kind, found, expected)


@pytest.mark.parametrize("symmetric", [False, True])
def test_kl_is_from_another_model(kind, symmetric):
    with torch.no_grad():
        q, _ = stock(tiny.random_model("llama"))
    reference = kind(tiny.random_model("llama"), Compute(CPU, "fp32"))

    def expected(model):
        p, _ = stock(model)
        return (kl_divergence(q, p) + symmetric * kl_divergence(p, q)).sum()

    def found(outputs, pack):
        with torch.no_grad():
            other = reference(pack)
        return outputs.kl(other, symmetric)

    check(kind, found, expected)
