"""DPO, ORPO, SimPO and KTO, against TRL's trainers."""

import math

import pytest
import torch

import tunesmith
from tests import tiny
from tests.objectives import peers
from tests.objectives.peers import OURS, labelled, pairs
from tunesmith.errors import ConfigError
from tunesmith.objectives.preference import KTO, odds_ratio_loss

# In one pack; with some pairs too long for a pack; and one sequence at a time.
PACKINGS = [{}, {"pack_tokens": 44}, {"path": "plain"}]


def trl_steps(objective, model):
    trl = pytest.importorskip("trl")
    from trl.experimental import cpo, orpo

    if objective == "dpo":
        reference = {"ref_model": tiny.load_stock(model)}
        trainer = peers.trl_trainer(
            trl.DPOTrainer, trl.DPOConfig, model, pairs(6), None, reference, beta=0.3
        )
    elif objective == "kto":
        reference = {"ref_model": tiny.load_stock(model)}
        trainer = peers.trl_trainer(
            trl.KTOTrainer, trl.KTOConfig, model, labelled(6), None, reference, beta=0.3
        )
    elif objective == "simpo":
        options = {"loss_type": "simpo", "cpo_alpha": 0, "beta": 0.3}
        trainer = peers.trl_trainer(cpo.CPOTrainer, cpo.CPOConfig, model, pairs(6), **options)
    else:

        class OnAnswers(orpo.ORPOTrainer):
            """TRL's likelihood term covers the prompt too, and ours does not."""

            def concatenated_forward(self, model, batch):
                *others, _ = super().concatenated_forward(model, batch)
                inputs = (batch[f"chosen_{name}"] for name in ("input_ids", "attention_mask"))
                return *others, model(*inputs, labels=batch["chosen_labels"]).loss

        trainer = peers.trl_trainer(OnAnswers, orpo.ORPOConfig, model, pairs(6), beta=0.3)
    return peers.steps_of(trainer)


@pytest.mark.parametrize("objective", ["dpo", "orpo", "simpo", "kto"])
def test_losses_and_gradients_equal_trls_however_it_is_packed(train, model, gradients, objective):
    theirs, rows = trl_steps(objective, model), labelled(6) if objective == "kto" else pairs(6)
    if objective == "kto":  # TRL shuffles once, and then gives each row its neighbour's answer
        rows = pytest.importorskip("datasets").Dataset.from_list(rows).shuffle(seed=42).to_list()
    for number, packing in enumerate(PACKINGS):
        gradients.clear()
        options = OURS | packing | {"objective": objective, "batch_size": 6, "beta": 0.3}
        run = train(f"run{number}", model, rows, **options)
        peers.assert_same_steps(run, gradients, theirs)
    if objective == "kto":
        baselines = [row["kl"] for row in tiny.metrics_of(run.path)]
        assert baselines == pytest.approx([row["kl"] for row in theirs[0]], abs=1e-3)


def test_a_pairs_prompt_is_computed_once(train, model, monkeypatch):
    from tunesmith.training.step import TrainStep

    packs, accumulate = [], TrainStep.accumulate
    monkeypatch.setattr(TrainStep, "accumulate", lambda *a: packs.append(a[1]) or accumulate(*a))
    train("run", model, pairs(8), pack_tokens=100, max_steps=2, eval_fraction=0)
    assert len(packs) > 2
    for pack in packs:
        for rejected, segment in zip(pack.sequences[1::2], pack.segments[1::2], strict=True):
            assert segment.inherited >= rejected.trained.argmax()


@pytest.mark.parametrize("options", [{}, {"method": "full"}, {"precision": "bf16"}], ids=str)
def test_the_reference_is_the_model_that_the_run_starts_from(train, model, options):
    start = train("sft", model, **options)
    run = train("dpo", start.path, pairs(22), **options)
    first = tiny.metrics_of(run.path)[0]
    assert run.summary.objective == "dpo"
    assert (first["loss"], run.summary.eval_loss_before) == pytest.approx([math.log(2)] * 2)
    assert (first["chosen_reward"], first["rejected_reward"]) == (0, 0)


@pytest.mark.parametrize("start", ["base", "adapter", "full"])
def test_lost_reference_scores_are_made_again_from_the_starting_model(train, stopped, model, start):
    options = {"model": train("sft", model).path if start == "adapter" else model}
    options |= {"rows": labelled(22), "method": "full" if start == "full" else "lora"}
    folder = stopped(2, **options)
    stored = folder / "reference.safetensors"
    stored.write_bytes(stored.read_bytes()[:-4] + b"\0\0\0\1")
    tunesmith.resume(folder)
    tiny.assert_same_run(train("whole", **tiny.STOPPABLE | options).path, folder)


def test_a_short_run_scores_only_what_it_meets_and_the_rest_when_it_is_lengthened(train, model):
    from safetensors.torch import load_file

    options = {"schedule": "constant", "warmup": 0, "eval_fraction": 0, "pack_tokens": 300}
    run = train("short", model, pairs(40), max_steps=2, **options)
    assert len(load_file(run.path / "reference.safetensors")["keys"]) == 2 * 2 * 4
    tunesmith.resume(run.path, max_steps=5)
    tiny.assert_close_runs(train("long", model, pairs(40), max_steps=5, **options).path, run.path)


def test_a_hybrid_model_takes_the_same_steps_packed_as_one_answer_at_a_time(train, tmp_path):
    hybrid = tiny.save_model(tmp_path / "hybrid", "lfm2")
    options = OURS | {"model": hybrid, "rows": pairs(4), "max_steps": 2}
    packed, plain = train("packed", **options), train("plain", path="plain", **options)
    assert packed.summary.path == "tuned"
    tiny.assert_close_runs(plain.path, packed.path)


def test_orpo_with_no_beta_is_sft(train, model):
    orpo = train("orpo", model, pairs(22), objective="orpo", beta=0, eval_fraction=0)
    sft = train("sft", model, pairs(22), answer_column="chosen", eval_fraction=0)
    losses = ([row["loss"] for row in tiny.metrics_of(run.path)] for run in (orpo, sft))
    assert next(losses) == pytest.approx(next(losses), rel=1e-4)


def test_orpo_is_finite_on_a_memorised_pair():
    means = torch.tensor([[0.0, 0.0, -1e-12, -90.0], [0.0, -90.0, -1e-12, 0.0]], requires_grad=True)
    (losses := odds_ratio_loss(*means, beta=0.1)).sum().backward()
    assert torch.cat([losses, means.grad.flatten()]).isfinite().all()


@pytest.mark.parametrize("batch_size", [1, 3])
def test_no_answer_meets_its_own_prompt_in_ktos_baseline(train, model, monkeypatch, batch_size):
    """The rows come as pairs, so each one's neighbour has the same prompt."""
    met, mismatched = set(), KTO._mismatched

    def record(self, examples):
        found = mismatched(self, examples)
        met.update(sequence.ids.tobytes() for (sequence,) in found)
        assert len(found) == len(examples)
        return found

    monkeypatch.setattr(KTO, "_mismatched", record)
    rows = [row | {"rejected": f"moon {n}"} for n, row in enumerate(pairs(6))]
    run = train("run", model, rows, objective="kto", batch_size=batch_size)
    own = tunesmith.inspect(model, rows, objective="kto", limit=0).examples
    assert met.isdisjoint(tiny.sequence(one.ids).ids.tobytes() for one in own)
    assert all(math.isfinite(row["loss"]) for row in tiny.metrics_of(run.path))


def test_kto_weighs_the_rarer_label_up_to_match_the_other(train, model):
    rows = [row | {"label": n < 2} for n, row in enumerate(labelled(8))]
    run = train("run", model, rows, batch_size=8, eval_fraction=0, max_steps=1)
    assert tiny.metrics_of(run.path)[0]["loss"] == pytest.approx((2 * 3 + 6) / 8 / 2)


@pytest.mark.parametrize("objective", ["dpo", "simpo", "kto"])
def test_the_verdict_and_evaluate_go_by_preference_accuracy(train, model, objective):
    rows = (labelled if objective == "kto" else pairs)(90)
    options = {"objective": objective, "max_steps": 20, "learning_rate": 3e-3}
    run = train("run", model, rows[:60], eval_data=rows[60:], **options)
    summary = run.summary
    assert summary.verdict.status == "learned"
    assert summary.verdict.reasons[0].startswith("Preference accuracy went from")
    assert summary.metrics["preference_accuracy"] > 0.9
    assert run.evaluate(rows[60:]).metrics.items() >= summary.metrics.items()
    if objective == "dpo":
        (test,) = tunesmith.compare(run.path).tests
        assert test.better == str(run.path)


def test_preferences_that_contradict_the_held_out_ones_are_worse(train, model):
    flipped = [row | {"chosen": row["rejected"], "rejected": row["chosen"]} for row in pairs(60)]
    run = train("run", model, flipped[:40], eval_data=pairs(60)[40:], max_steps=10, keep="last")
    assert run.summary.verdict.status == "worse"


def test_after_sft_on_the_chosen_answers_the_same_file_is_read_as_pairs(train, model):
    start = train("sft", model, pairs(8), answer_column="chosen", max_steps=1)
    assert train("dpo", start.path, pairs(8), max_steps=1).summary.objective == "dpo"


@pytest.mark.parametrize(
    ("options", "problem"),
    [
        ({"dropout": 0.1}, "--dropout does not work with DPO"),
        ({"train_on_prompt": True}, "--train-on-prompt does not work"),
        ({"stream": True}, "--stream does not work"),
        ({"beta": 0}, "no gradient"),
        ({"objective": "dpo", "reward": "exact_match"}, "--reward belongs to GRPO"),
    ],
)
def test_options_that_cannot_work_are_refused(train, model, tmp_path, options, problem):
    with pytest.raises(ConfigError, match=problem):
        train("run", model, tiny.write_rows(tmp_path / "pairs.jsonl", pairs(8)), **options)
