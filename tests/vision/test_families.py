"""Each family that reads images, against its stock model and processor, and against PEFT."""

import peft
import pytest
import torch

import tunesmith
from tests import tiny
from tests.vision import vlms
from tunesmith.models.forward.packed import PackedForward
from tunesmith.vision.families import FAMILIES

EXACT = {"precision": "fp32", "device": "cpu"}
ONE_STEP = {"max_steps": 1, "batch_size": 5, "warmup": 0, "samples": 0, **EXACT}
# With so large an epsilon, AdamW's first step is the gradient times the rate over epsilon.
DESCENT = {"learning_rate": 1e3, "epsilon": 1e3, "max_grad_norm": 0, "weight_decay": 0}


@pytest.fixture(scope="module", params=[name for name in vlms.VLMS if "one_tile" not in name])
def base(request, tmp_path_factory):
    return vlms.save(request.param, tmp_path_factory.mktemp(request.param))


def test_every_family_that_is_offered_is_tested_here():
    from tests.families import FAMILIES as TEXT

    tested = {own.get("model_type", TEXT[name].model_type) for name, own, *_ in vlms.VLMS.values()}
    assert tested == set(FAMILIES)


@pytest.mark.parametrize("train_vision", [False, True])
def test_a_pack_has_the_stock_loss_and_gradients(base, tmp_path, train_vision):
    options = ONE_STEP | DESCENT | {"method": "full", "train_vision": train_vision}
    run = tunesmith.train(base, vlms.rows(), output=tmp_path / "run", eval_fraction=0, **options)
    (stock, processor), (trained, _) = vlms.load(base), vlms.load(run.path / "model")
    (loss := vlms.stock_loss(stock, processor, vlms.chats())).backward()
    assert tiny.metrics_of(run.path)[-1]["loss"] == pytest.approx(loss.item(), rel=2e-5)
    moved = 0
    for (name, before), after in zip(stock.named_parameters(), trained.parameters(), strict=True):
        is_in_tower = not any(part in name for part in ("language_model", "text_model", "lm_head"))
        if before.grad is None or (is_in_tower and not train_vision):
            assert after.equal(before), name
        else:
            moved += is_in_tower and bool(before.grad.any())
            error = (before - after - before.grad).norm()
            assert error <= 3e-3 * before.grad.norm() + 1e-5, name
    assert bool(moved) == train_vision


def test_the_adapter_in_peft_and_the_export_are_the_trained_model(base, tmp_path):
    options = ONE_STEP | {"learning_rate": 0.01, "rank": 4, "train_vision": True}
    rows = vlms.rows()
    run = tunesmith.train(base, rows, output=tmp_path / "run", eval_data=rows, **options)
    assert abs(run.summary.eval_loss_after - run.summary.eval_loss_before) > 0.01
    assert any("vis" in name for name in tiny.weights_of(run.path))
    merged, processor = vlms.load(run.export(tmp_path / "merged", dtype="fp32"))
    adapted = peft.PeftModel.from_pretrained(vlms.load(base)[0], run.path / "adapter")
    with torch.no_grad():
        for model in (merged, adapted):
            loss = vlms.stock_loss(model, processor, vlms.chats()).item()
            assert loss == pytest.approx(run.summary.eval_loss_after, rel=5e-5)
    prompts = [chat[:-1] for chat in vlms.chats()]
    replies = tunesmith.load(run, **EXACT).generate(prompts, max_new_tokens=6)
    assert replies == [vlms.stock_reply(merged, processor, one, 6) for one in prompts]


def test_the_cap_on_resolution_goes_with_the_export(base, tmp_path):
    chats = [vlms.chat([vlms.picture(0, 200, 150), "What is it?"], "The sea")]
    rows, options = [{"messages": chats[0]}], ONE_STEP | {"max_image_size": 64}
    run = tunesmith.train(base, rows, output=tmp_path / "run", eval_data=rows, **options)
    model, processor = vlms.load(run.export(tmp_path / "merged", dtype="fp32", check=False))
    loss = vlms.stock_loss(model, processor, chats).item()
    assert loss == pytest.approx(run.summary.eval_loss_after, rel=5e-5)
    assert tunesmith.evaluate(run, rows, **EXACT).loss == pytest.approx(loss, rel=5e-5)
    lengths = [
        vlms.stock_inputs(p, chats[0]).input_ids.numel() for p in (processor, vlms.load(base)[1])
    ]
    assert (lengths[0] < lengths[1]) == any(n in base.name for n in ("qwen", "mistral"))


def test_a_later_turn_finds_its_images_in_the_kv_cache(base, monkeypatch):
    first = vlms.chat([vlms.picture(0, 60, 90), "What is it?"], "The sea")
    second = [*first, *vlms.chat(["And now?"], "Moon")]
    third = [*second, *vlms.chat([vlms.picture(1, 90, 60), "And this?"], "A river")]
    known, prefill = [], PackedForward.prefill

    def noted(forward, prompts, cache):
        known.append(prompts[0].known)
        return prefill(forward, prompts, cache)

    monkeypatch.setattr(PackedForward, "prefill", noted)
    model, (stock, processor) = tunesmith.load(base, **EXACT), vlms.load(base)
    for turns in (first, second, third):
        reply = model.generate(turns[:-1], max_new_tokens=4)
        assert reply == vlms.stock_reply(stock, processor, turns[:-1], 4)
    image_ends = vlms.stock_inputs(processor, first[:1]).input_ids.numel()
    assert known[-2] >= image_ends or "qwen3_5" in base.name  # a hybrid keeps no prefix
