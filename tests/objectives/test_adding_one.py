"""A new objective, as docs/architecture.md shows it, against the same loss on the stock model."""

import pytest
import torch

import tunesmith
from tests import tiny
from tunesmith.objectives.base import Loss
from tunesmith.objectives.sft import SFT


class Focal(SFT):
    """Focal loss (Lin et al., 2017): a token counts less the likelier it already is."""

    def loss(self, outputs, pack):
        logprobs = outputs.logprobs()
        total = -((1 - logprobs.exp()) ** 2 * logprobs).sum()
        return Loss(total, {"probability": logprobs.exp().sum()})


@pytest.mark.parametrize("options", [{"pack_tokens": 70}, {"path": "plain"}], ids=str)
def test_an_objective_is_one_small_class(train, llama, data, monkeypatch, options):
    monkeypatch.setattr(
        "tunesmith.training.trainer.objective_for",
        lambda run: setattr(f := Focal(), "run", run) or f,
    )
    run = train(method="full", batch_size=22, max_steps=1, eval_fraction=0, **options)

    model, chances = tiny.load_stock(llama), []
    for example in tunesmith.inspect(llama, data, limit=0).examples:
        ids, trained = torch.tensor(example.ids), torch.tensor(example.trained[1:]).bool()
        chances.append(model(ids[None]).logits[0, :-1].softmax(-1)[trained, ids[1:][trained]])
    p = torch.cat(chances)
    (loss := -((1 - p) ** 2 * p.log()).mean()).backward()
    norm = torch.nn.utils.get_total_norm([weight.grad for weight in model.parameters()])

    (step,) = tiny.metrics_of(run.path)
    found = (step["loss"], step["grad_norm"], step["probability"])
    assert found == pytest.approx((loss.item(), norm.item(), p.mean().item()), rel=1e-4)
