import peft
import pytest
import torch
from torch.distributions import Categorical, kl_divergence
from torch.nn import functional as F

import tunesmith
from tests import tiny


@pytest.mark.parametrize(
    ("family", "path"),
    [("llama", "auto"), ("gemma2", "auto"), ("granite", "auto"), ("llama", "plain")],
)
def test_anchors_train_as_a_divergence_from_the_base_does_in_peft(train, tmp_path, family, path):
    base = tiny.save_model(tmp_path / "base", family)
    rows = [row | {"anchor": True} if n % 2 else row for n, row in enumerate(tiny.questions(6))]
    options = {"batch_size": 6, "schedule": "constant", "warmup": 0, "pack_tokens": 110}
    options |= {
        "model": base,
        "rows": rows,
        "path": path,
        "checkpoint_every": 3,
        "eval_fraction": 0,
    }
    run = train(**options)

    checkpoint = run.path / "checkpoints/step-3/adapter"
    model = peft.PeftModel.from_pretrained(tiny.load_stock(base), checkpoint, is_trainable=True)
    total = targets = 0
    for row, example in zip(rows, tunesmith.inspect(base, rows, limit=0).examples, strict=True):
        ids, trained = torch.tensor(example.ids), torch.tensor(example.trained[1:]).bool()
        logits = model(ids[None]).logits[0, :-1][trained]
        if "anchor" in row:
            with torch.no_grad(), model.disable_adapter():
                before = Categorical(logits=model(ids[None]).logits[0, :-1][trained])
            now = Categorical(logits=logits)
            total = total + (kl_divergence(now, before) + kl_divergence(before, now)).sum()
        else:
            total = total + F.cross_entropy(logits, ids[1:][trained], reduction="sum")
        targets += len(logits)
    (total / targets).backward()
    norm = torch.nn.utils.get_total_norm([p.grad for p in model.parameters() if p.requires_grad])
    step = tiny.metrics_of(run.path)[3]
    assert (step["loss"], step["grad_norm"]) == pytest.approx(
        (total.item() / targets, norm.item()), rel=1e-4
    )


def test_anchors_alone_start_at_no_loss_and_full_training_learns_them_as_written(train):
    rows = [row | {"anchor": True} for row in tiny.questions(6)]
    assert tiny.metrics_of(train(rows=rows).path)[0]["loss"] == pytest.approx(0, abs=1e-6)
    marked, plain = (
        train("a", rows=rows, method="full"),
        train("b", rows=tiny.questions(6), method="full"),
    )
    tiny.assert_same_run(marked.path, plain.path)
