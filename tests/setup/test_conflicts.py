import pytest

import tunesmith


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"warmup": 1000, "max_steps": 3}, "--warmup is 1,000 steps and the run has only 3"),
        ({"method": "full", "rank": 8}, "--rank has no effect"),
        ({"epochs": 2, "max_steps": 3}, "--epochs has no effect"),
        ({"decay": 0.5}, "--decay has no effect"),
        ({"schedule": "constant", "final_learning_rate": 1e-6}, "--final-learning-rate has no"),
        ({"eval_fraction": 0, "eval_every": 2}, "--eval-every has no effect"),
        ({"few_shot": 2}, "--few-shot has no effect"),
        ({"checkpoint_every": 500}, "--checkpoint-every has no effect"),
        ({"offload_activations": True, "recompute_layers": 0}, "--offload-activations has no"),
    ],
    ids=str,
)
def test_an_option_that_would_do_nothing_gets_a_warning(llama, data, told, options, message):
    tunesmith.plan(llama, data, device="cpu", **options)
    (warning,) = [record.getMessage() for record in told.records if record.levelname == "WARNING"]
    assert message in warning


@pytest.mark.parametrize("options", [{}, {"method": "full"}, {"max_tokens": 500}], ids=str)
def test_a_run_s_own_config_gets_no_warning(llama, data, tmp_path, told, options):
    usual = {"samples": 0, "device": "cpu"} | (
        options if "max_tokens" in options else {"epochs": 1}
    )
    run = tunesmith.train(llama, data, output=tmp_path / "run", **usual | options)
    tunesmith.plan(config=run.path / "config.yaml")
    assert [record for record in told.records if record.levelname == "WARNING"] == []
