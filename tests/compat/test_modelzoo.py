import math
import sys

import pytest
import yaml

import tunesmith
from tests import tiny
from tunesmith.config import combine
from tunesmith.errors import ConfigError
from tunesmith.training.lr_schedule import LRSchedule

LLAMA = {"position_embedding_type": "rotary", "norm_type": "rmsnorm", "nonlinearity": "swiglu"}
SIZES = {
    "hidden_size": 32,
    "num_heads": 4,
    "num_hidden_layers": 2,
    "filter_size": 48,
    "vocab_size": 448,
}


@pytest.fixture
def imported(tmp_path):
    def run(*documents):
        paths = [tmp_path / f"{n}.yaml" for n in range(len(documents))]
        for path, document in zip(paths, documents, strict=True):
            path.write_text(document if isinstance(document, str) else yaml.safe_dump(document))
        return tunesmith.import_config(paths, tmp_path / "out.yaml", overwrite=True)

    return run


def trainer(fit=None, **init):
    return {"trainer": {"init": init} | ({"fit": fit} if fit else {})}


def ramp(name, start, end, steps):
    return {name: {"initial_learning_rate": start, "end_learning_rate": end, "total_iters": steps}}


def sequential(*schedulers, **more):
    return {"SequentialLR": {"schedulers": list(schedulers), **more}}


@pytest.mark.parametrize(
    ("scheduler", "expected"),
    [
        ({"ConstantLR": {"learning_rate": "3e-1"}}, [0.3] * 6),
        (ramp("LinearLR", 6, 0, 6), [6, 5, 4, 3, 2, 1]),
        (ramp("LinearLR", 0, 4, 2), [0, 2, 4, 4, 4, 4]),
        (ramp("CosineDecayLR", 5, 1, 3), [5, 4, 2, 1, 1, 1]),
        (
            sequential(ramp("LinearLR", 0, 5, 2), ramp("CosineDecayLR", 5, 1, 3)),
            [0, 2.5, 5, 4, 2, 1],
        ),
        (
            sequential(ramp("LinearLR", 0, 2, 2), ramp("LinearLR", 9, 0, 3), milestones=[4]),
            [0, 1, 2, 2, 9, 6],
        ),
        (
            sequential(
                ramp("LinearLR", 0, 8, 8), {"ConstantLR": {"learning_rate": 7}}, milestones=[3]
            ),
            [0, 1, 2, 7, 7, 7],
        ),
    ],
)
def test_each_scheduler_gives_the_rates_of_its_formula(imported, scheduler, expected):
    result = imported(trainer(schedulers=[scheduler], loop={"max_steps": 6}))
    schedule = LRSchedule.of(combine(result.output, {}), 6)
    assert [schedule.rate(step) for step in range(1, 7)] == pytest.approx(expected)
    assert not result.dropped


@pytest.mark.parametrize(
    ("model", "parameters"),
    [
        # Tied tables; positions; attention, MLP and two norms with biases; the last norm.
        (SIZES, 448 * 32 + 1024 * 32 + 2 * (4 * 33 * 32 + 33 * 48 + 49 * 32 + 4 * 32) + 2 * 32),
        (
            SIZES
            | LLAMA
            | {"share_embedding_weights": False, "attention_module": "multiquery_attention"}
            | {"extra_attention_params": {"num_kv_groups": 2}, "use_ffn_bias": False}
            | {"use_projection_bias_in_attention": False, "use_ffn_bias_in_attention": False},
            2 * 448 * 32 + 2 * (2 * 32 * 32 + 2 * 32 * 16 + 3 * 32 * 48 + 2 * 32) + 32,
        ),
    ],
)
def test_a_model_has_the_parameters_that_its_keys_describe(imported, model, parameters):
    assert tunesmith.plan(imported(trainer(model=model)).output).parameters == parameters


def test_phases_train_and_survive_the_run_s_config(imported, llama, data, tmp_path):
    scheduler = sequential(ramp("LinearLR", 0, 0.02, 2), ramp("LinearLR", 0.02, 0, 2))
    config = imported(trainer(model=SIZES, schedulers=[scheduler], loop={"max_steps": 4})).output
    run = tunesmith.train(config, data, tokenizer=str(llama), output=tmp_path / "run")
    again = tunesmith.train(run.path / "config.yaml", output=tmp_path / "again")
    assert [row["learning_rate"] for row in tiny.metrics_of(again.path)] == [0, 0.01, 0.02, 0.01]


def test_data_files_fill_their_loaders_and_a_hook_is_never_imported(
    imported, tmp_path, monkeypatch
):
    (tmp_path / "own_hooks.py").write_text("raise SystemExit")
    monkeypatch.syspath_prepend(tmp_path)

    def source(name):
        setup = {"data": {"type": "local", "source": f"raw/{name}"}, "output_dir": f"out/{name}"}
        return {"setup": setup, "processing": {"read_hook": "own_hooks:read", "surprise": 1}}

    fit = {"train_dataloader": {"data_dir": "a"}, "val_dataloader": [{"data_dir": "b"}]}
    result = imported(source("b"), trainer(fit, callbacks=[{"own_hooks.Watch": {}}]), source("a"))
    assert (result.config["data"], result.config["eval_data"]) == (["raw/a"], ["raw/b"])
    assert "own_hooks" not in sys.modules
    reasons = {one.key: one.reason for one in result.dropped}
    assert "not imported" in reasons["processing.read_hook"]
    assert {"processing.surprise", "trainer.init.callbacks[0].own_hooks.Watch"} <= reasons.keys()
    shards = imported(trainer(fit))
    assert (shards.config["data"], shards.config["eval_data"], len(shards.missing)) == ("a", "b", 2)


BOMB = "a0: &a0 {x: 1}\n" + "".join(
    f"a{n + 1}: &a{n + 1} {{x: *a{n}, y: *a{n}}}\n" for n in range(60)
)


@pytest.mark.parametrize(
    ("document", "message"),
    [
        (trainer(model={"position_embedding_type": "alibi"}), "neither a Llama nor a GPT-2"),
        (trainer(model=LLAMA | {"rotary_dim": 8}), "model.rotary_dim cannot be 8"),
        (trainer(model={"hidden_size": "wide"}), "model.hidden_size cannot be 'wide'"),
        (trainer(optimizer={"Lion": {}}), "only AdamW"),
        (trainer(schedulers=[{"StepLR": {"gamma": 1}}]), "StepLR has no counterpart"),
        (
            trainer(schedulers=[{"LinearLR": {"total_iters": 1}}]),
            "initial_learning_rate is missing",
        ),
        ({"model": {}, "runconfig": {}}, "neither one `trainer` nor a `setup`"),
        ("trainer: !!python/name:os.system", "not valid YAML"),
        ("trainer: {init: {seed: 1}}\n" + BOMB, "Remove the aliases"),
    ],
    ids=range(9),
)
def test_what_would_train_another_model_is_refused(imported, tmp_path, document, message):
    with pytest.raises(ConfigError, match=message):
        imported(document)
    assert not (tmp_path / "out.yaml").exists()


def test_the_tutorial_s_files_import_and_train_as_they_ask(shared, llama, tmp_path):
    files = sorted((shared.parent / "modelzoo").glob("*.yaml"))
    result = tunesmith.import_config(files, tmp_path / "zoo.yaml")
    assert not [one for one in result.dropped if "no such setting" in one.reason]
    config = result.config | {"data": None}
    assert tunesmith.plan(**config).parameters == 8_030_261_248

    small = {"hidden_size": 64, "intermediate_size": 48, "num_hidden_layers": 2, "vocab_size": 448}
    run = tunesmith.train(
        result.output,
        shared / "tinyshakespeare.txt",
        architecture=config["architecture"] | small | {"num_attention_heads": 8},
        tokenizer=str(llama),
        max_length=32,
        tasks="none",
        output=tmp_path / "run",
    )
    expected = [1e-5 + 4e-5 * (1 + math.cos(math.pi * done / 18)) / 2 for done in range(18)]
    assert [row["learning_rate"] for row in tiny.metrics_of(run.path)] == pytest.approx(expected)
