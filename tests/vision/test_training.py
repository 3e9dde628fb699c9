"""What holds for text holds with images: packing, resuming, workers and other objectives."""

import shutil
from pathlib import Path

import pytest
import torch

import tunesmith
from tests import tiny
from tests.vision import vlms
from tunesmith.models.vision import Tower

EXACT = {"precision": "fp32", "device": "cpu"}
SMOOTH = {"learning_rate": 1e-3, "epsilon": 1e-3, "eval_fraction": 0.2, **EXACT}


@pytest.fixture
def seen(monkeypatch, tmp_path):
    """The key of each image that the tower has run on, from an empty cache."""
    keys, run = [], Tower._run
    monkeypatch.setenv("TUNESMITH_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(Tower, "_run", lambda self, one: keys.append(one.key) or run(self, one))
    return keys


def test_a_frozen_tower_runs_once_for_each_image_over_epochs_and_runs(
    train, smolvlm, seen, tmp_path
):
    first = train("first", smolvlm, vlms.rows(9), epochs=2, **SMOOTH)
    assert len(seen) == len(set(seen)) == 9
    second = train("second", smolvlm, vlms.rows(9), epochs=2, **SMOOTH)
    assert len(seen) == 9
    tiny.assert_same_run(first.path, second.path)
    next(tmp_path.glob("cache/tokens/images-*/*.safetensors")).write_bytes(b"damaged")
    tiny.assert_same_run(first.path, train("third", smolvlm, vlms.rows(9), epochs=2, **SMOOTH).path)
    assert len(seen) == 10


def test_other_weights_in_the_same_folder_do_not_take_the_cached_features(smolvlm, tmp_path):
    folder = shutil.copytree(smolvlm, tmp_path / "model")
    tunesmith.evaluate(folder, vlms.rows(), **EXACT)
    model, processor = vlms.load(smolvlm)
    with torch.no_grad():
        model.model.connector.modality_projection.proj.weight.neg_()
        model.save_pretrained(folder)
        expected = vlms.stock_loss(model, processor, vlms.chats()).item()
    assert tunesmith.evaluate(folder, vlms.rows(), **EXACT).loss == pytest.approx(
        expected, rel=1e-5
    )


@pytest.mark.parametrize("train_vision", [False, True])
def test_rows_with_any_number_of_images_train_together_as_alone(train, smolvlm, train_vision):
    options = SMOOTH | {"model": smolvlm, "rows": vlms.rows(13), "train_vision": train_vision}
    apart = train("apart", pack_tokens=1, recompute_layers=4, stream_layers=2, **options)
    tiny.assert_close_runs(train("together", **options).path, apart.path)


@pytest.mark.parametrize(
    "options", [{}, {"train_vision": True}, {"train_vision": True, "method": "full"}]
)
def test_a_run_resumes_exactly_without_its_images_or_its_cache(
    train, stopped, smolvlm, seen, tmp_path, options
):
    options = options | {"model": smolvlm, "batch_size": 1, "max_steps": 9, "pack_tokens": 200}
    whole = train("whole", rows=vlms.rows(10), **tiny.STOPPABLE | options)
    folder = stopped(3, rows=vlms.rows(10), **options)
    shutil.rmtree(tmp_path / "cache")
    tiny.assert_same_run(whole.path, tunesmith.resume(folder).path)


@pytest.mark.parametrize(
    "options",
    [
        {"train_vision": True},
        pytest.param({}, marks=pytest.mark.slow),
        pytest.param(
            {"train_vision": True, "method": "full", "shard": True}, marks=pytest.mark.slow
        ),
    ],
)
def test_a_worker_with_no_image_keeps_in_step(train, smolvlm, options):
    options = options | SMOOTH | {"model": smolvlm, "rows": vlms.rows(11), "batch_size": 2}
    alone = train("alone", max_steps=8, **options | {"shard": None})
    tiny.assert_close_runs(alone.path, train("together", max_steps=8, devices=2, **options).path)


def test_a_step_with_no_image_leaves_the_tower_alone_on_any_device(train, smolvlm, accelerator):
    options = SMOOTH | {"model": smolvlm, "train_vision": True, "method": "full", "batch_size": 1}
    rows = [*vlms.rows(2)[1:], {"question": "Who?", "answer": "Nobody"}]
    options |= {"rows": rows, "shuffle": False, "eval_fraction": 0, "device": accelerator}
    options |= {"schedule": "constant", "warmup": 0, "epochs": 1}
    runs = [train(f"{steps}", max_steps=steps, **options) for steps in (1, 2)]
    first, second = (vlms.load(run.path / "model")[0].state_dict() for run in runs)
    moved = {name for name in first if not torch.equal(first[name], second[name])}
    assert moved
    assert not any("vision_model" in name for name in moved)


def test_dpo_on_pairs_about_an_image_has_the_loss_of_the_formula(train, smolvlm):
    images, sides = [vlms.picture(n) for n in range(4)], {"chosen": "The sea", "rejected": "moon"}
    rows = [{"image": image, "prompt": "What is it?", **sides} for image in images]
    run = train(model=smolvlm, rows=rows, eval_data=rows, beta=0.1, keep="last", **EXACT)
    (base, processor), (tuned, _) = (
        vlms.load(smolvlm),
        vlms.load(run.export(run.path.parent / "m", dtype="fp32")),
    )

    def margin(model, image):
        chosen, rejected = (
            -vlms.stock_loss(model, processor, [vlms.chat([image, "What is it?"], answer)])
            * (len(processor.tokenizer.encode(answer)) + 1)
            for answer in sides.values()
        )
        return chosen - rejected

    with torch.no_grad():
        gains = torch.stack([margin(tuned, image) - margin(base, image) for image in images])
    expected = -torch.nn.functional.logsigmoid(0.1 * gains).mean().item()
    assert run.summary.eval_loss_after == pytest.approx(expected, rel=1e-3)
    assert expected < 0.6


def test_grpo_samples_its_replies_with_the_image(train, smolvlm):
    asked = []

    def length(prompts, completions, **_):
        asked.extend(completions)
        return [float(len(str(one))) for one in completions]

    rows = [{"image": vlms.picture(n), "prompt": "What is it?"} for n in range(4)]
    options = {"generations": 4, "max_new_tokens": 5, "temperature": 0.01, "max_steps": 1}
    train(model=smolvlm, rows=rows, reward=length, eval_fraction=0, **options | EXACT)
    stock = vlms.load(smolvlm)
    replies = {
        vlms.stock_reply(*stock, vlms.chat([row["image"], row["prompt"]]), 5) for row in rows
    }
    assert len(replies) > 1
    assert replies <= {one if isinstance(one, str) else one[0]["content"] for one in asked}


def test_prepared_data_carries_its_images(train, smolvlm, tmp_path):
    tunesmith.prepare(smolvlm, vlms.rows(9), tmp_path / "prepared")
    runs = [
        train(n, smolvlm, data) for n, data in [("a", vlms.rows(9)), ("b", tmp_path / "prepared")]
    ]
    tiny.assert_same_run(*(run.path for run in runs))


def test_version_2_of_the_token_store_opens_with_its_images(smolvlm):
    """It is `vlms.rows()`, as `prepare` first wrote it. It is never written again."""
    found = tunesmith.evaluate(smolvlm, Path(__file__).parent / "store-2", **EXACT).loss
    assert found == pytest.approx(
        vlms.stock_loss(*vlms.load(smolvlm), vlms.chats()).item(), rel=1e-5
    )


@pytest.mark.parametrize(("question", "metric"), [("Read.", "edit_similarity"), ("Is {}?", "loss")])
def test_transcription_is_judged_by_the_replies(train, smolvlm, question, metric):
    answer = "the river runs {} times to the end of the sea"
    rows = [
        {"image": vlms.picture(n), "question": question.format(n), "answer": answer.format(n)}
        for n in range(9)
    ]
    run = train("run", smolvlm, rows, max_steps=1, samples=2, **SMOOTH)
    assert f"metric: {metric}" in (run.path / "config.yaml").read_text()
    assert list(run.summary.metrics) == [metric] * (metric != "loss")
