"""Other trainers' names mean the same as flags, as keys of a config file and as keywords."""

import ast
import dataclasses
import re
import shlex
from pathlib import Path

import peft
import pytest
import torch
import transformers
import yaml

import tunesmith
from tunesmith import config
from tunesmith.cli import main
from tunesmith.cli.flags import OPTIONS
from tunesmith.config import Settings, combine
from tunesmith.config.aliases import ALIASES, Needless, Refused, Same
from tunesmith.errors import ConfigError


class ParsedError(Exception):
    """Stops `train` once it has its settings."""


@pytest.fixture
def typed(monkeypatch):
    """The settings that a command line of `train` gives."""

    def stop(*, config, overwrite, trust_config, **keywords):
        raise ParsedError(combine(config, keywords))

    def settings(line):
        monkeypatch.setattr(tunesmith.cli, "_api", lambda _: stop)
        with pytest.raises(ParsedError) as stopped:
            main(["train", *shlex.split(line)])
        return stopped.value.args[0].flat(exclude_defaults=True)

    return settings


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        ({"lr": 0.001, "num_train_epochs": 2}, {"learning_rate": 0.001, "epochs": 2}),
        ({"lora_r": 8, "lora_alpha": 4}, {"rank": 8, "alpha": 4}),
        ({"lora_dropout": 0.1, "max_seq_length": 64}, {"dropout": 0.1, "max_length": 64}),
        ({"save_steps": 5, "eval_steps": 3}, {"checkpoint_every": 5, "eval_every": 3}),
        ({"save_total_limit": 1, "output_dir": "out"}, {"keep_checkpoints": 1, "output": "out"}),
        ({"warmup_steps": 7}, {"warmup": 7}),
        ({"warmup_ratio": 0.1, "max_steps": -1}, {"warmup": 0.1}),
        ({"load_in_4bit": True, "bf16": True}, {"quantize": "nf4", "precision": "bf16"}),
        ({"load_in_4bit": False, "bf16": False, "fp16": True}, {"precision": "fp16"}),
        ({"fp16": False, "bf16": False}, {"precision": "fp32"}),
        ({"fp16": False}, {}),
        ({"method": "qlora"}, {"quantize": "nf4"}),
        ({"adapter": "qlora", "load_in_4bit": True}, {"quantize": "nf4"}),
        ({"use_peft": False, "train_on_inputs": True}, {"method": "full", "train_on_prompt": True}),
        ({"completion_only_loss": False}, {"train_on_prompt": True}),
        ({"completion_only_loss": False, "assistant_only_loss": True}, {}),
        ({"optim": "paged_adamw_8bit"}, {"optimizer": "adamw8bit"}),
        ({"adam_beta2": 0.95}, {"betas": [0.9, 0.95]}),
        ({"lr": 0.001, "learning_rate": "1e-3"}, {"learning_rate": 0.001}),
        (
            {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 4},
            {"per_device_batch_size": 8},
        ),
        ({"batch_size": 4, "gradient_accumulation_steps": 1}, {"batch_size": 4}),
        ({"model_name_or_path": "m", "dataset_name": "d"}, {"model": "m", "data": ["d"]}),
        ({"packing": True, "gradient_checkpointing": True, "logging_steps": 1}, {}),
        ({"trust_remote_code": False, "report_to": "none", "save_strategy": "steps"}, {}),
    ],
    ids=str,
)
def test_an_alias_means_the_same_in_each_place(typed, tmp_path, theirs, ours):
    (tmp_path / "c.yaml").write_text(yaml.safe_dump(theirs))
    assert combine(tmp_path / "c.yaml", {}).flat(exclude_defaults=True) == ours
    assert combine(None, theirs).flat(exclude_defaults=True) == ours
    assert typed(" ".join(f"--{name} {value}" for name, value in theirs.items())) == ours
    assert typed(" ".join(f"--{k.replace('_', '-')}={v}" for k, v in theirs.items())) == ours


def test_a_switch_or_a_list_takes_only_its_own_words(typed):
    line = "--bf16 m --packing a.csv --lora-target-modules q v --shuffle False --load-in-4bit"
    assert typed(line) == {
        "model": "m",
        "data": ["a.csv"],
        "precision": "bf16",
        "target_modules": ["q", "v"],
        "shuffle": False,
        "quantize": "nf4",
    }


def test_a_path_called_true_stays_a_path(typed, tmp_path, monkeypatch):
    (tmp_path / "true").mkdir()
    monkeypatch.chdir(tmp_path)
    assert typed("m --fix-text true") == {"model": "m", "data": ["true"], "fix_text": True}


ACCUMULATED = {"micro_batch_size": 2, "gradient_accumulation_steps": 4}


@pytest.mark.parametrize(
    ("file", "flags", "expected"),
    [
        ({"learning_rate": 1}, "--lr 2", {"learning_rate": 2}),
        ({"lr": 1}, "--learning-rate 2", {"learning_rate": 2}),
        ({"max_steps": 9}, "--num-train-epochs 2", {"epochs": 2}),
        ({"max_steps": 9}, "--max-steps -1", {}),
        ({"bf16": True}, "--fp16", {"precision": "fp16"}),
        ({"bf16": True}, "--fp16 False", {"precision": "bf16"}),
        ({"bf16": True}, "--bf16 False", {"precision": "fp32"}),
        ({"quantize": "nf4"}, "--load-in-4bit False", {}),
        ({"base_model": "m"}, "--data a b", {"model": "m", "data": ["a", "b"]}),
        (ACCUMULATED, "--per-device-train-batch-size 3", {"per_device_batch_size": 12}),
        (ACCUMULATED, "--gradient-accumulation-steps 3", {"per_device_batch_size": 6}),
        (ACCUMULATED, "--batch-size 5", {"batch_size": 5}),
    ],
    ids=str,
)
def test_a_flag_overrides_the_file_under_any_name(typed, tmp_path, file, flags, expected):
    (tmp_path / "c.yaml").write_text(yaml.safe_dump(file))
    assert typed(f"--config {tmp_path / 'c.yaml'} {flags}") == expected


@pytest.mark.parametrize(
    "both",
    [
        {"lr": 1, "learning_rate": 2},
        {"lora_r": 1, "r": 2},
        {"bf16": True, "fp16": True},
        {"bf16": False, "precision": "bf16"},
        {"method": "qlora", "quantize": "int8"},
        {"adam_beta1": 0.8, "betas": [0.9, 0.95]},
    ],
    ids=str,
)
def test_two_names_that_disagree_are_an_error(tmp_path, both):
    (tmp_path / "c.yaml").write_text(yaml.safe_dump(both, sort_keys=False))
    with pytest.raises(ConfigError, match=r"c\.yaml: .* but both set") as error:
        combine(tmp_path / "c.yaml", {})
    assert all(f"{name} is" in error.value.problem for name in both)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("train m d --lr 1 --learning-rate 2", "both set learning_rate"),
        ("train m d --lr 1 --lr 2", "--lr is given twice"),
        ("train m d --method qlora --method full", "--method is given twice"),
        ("train m d --dataset e", "DATA is given twice"),
        ("train m d --lr", "--lr needs a value"),
        ("train m d --warmup-ratio 2", "below 1"),
        ("train m d --gradient-accumulation-steps 4", "--batch-size"),
        ("train m d --trust-remote-code", "never run"),
        ("train m d --deepspeed zero3.json", "--shard"),
        ("train m d --wandb_entity team", "--report-to wandb"),
        ("train m d --load-in-8bit", "--quantize nf4"),
        ("generate m hi --do-sample", "--temperature"),
        ("generate --model m hi", "as an argument"),
        ("train m d --lora-alfa 1", "Unknown option: --lora-alfa"),
        ("train m d --batchsize 1", "Did you mean --batch-size?"),
        ("train m d --epoch 1", "Did you mean --epochs?"),
        ("train m d --lora-aplha 1", "Did you mean --lora-alpha?"),
    ],
)
def test_a_flag_that_cannot_be_followed_says_what_to_do(command, line, message):
    status, _, err = command(*line.split())
    assert status == 2
    assert message in err


UNRELATED = "min_length max_prompt_length tf32 port num_beams save_only_model eval_delay"


@pytest.mark.parametrize("name", UNRELATED.split())
def test_an_unrelated_option_is_never_suggested(command, name):
    _, _, err = command("train", "m", "d", f"--{name}", 1)
    assert err == f"Error: Unknown option: --{name}.\nSee `tunesmith train --help-all`.\n"
    with pytest.raises(ConfigError) as error:
        Settings.parse({name: 1})
    assert "Did you mean" not in str(error.value)


def test_the_table_names_only_options_that_exist():
    models = (*OPTIONS.values(), Settings)
    options = {name for model in models for name in model.fields()}
    assert {alias.option for alias in ALIASES.values()} - {None} <= options
    texts = [alias.notice for alias in ALIASES.values() if isinstance(alias, Needless)]
    texts += [alias.remedy for alias in ALIASES.values() if isinstance(alias, Refused)]
    named = {flag.replace("-", "_") for flag in re.findall(r"--([a-z-]+)", " ".join(texts))}
    assert named <= options
    assert all(alias != Same(name) for name, alias in ALIASES.items())


def test_an_alias_never_shadows_an_option():
    assert config.Settings.parse({"max_tokens": 5}).optimizer.max_tokens == 5
    assert config.GenerateOptions.parse({"max_tokens": 5}).max_new_tokens == 5
    assert config.DeviceOptions.parse({"dtype": torch.bfloat16}).precision == "bf16"
    assert config.ExportOptions.parse({"dtype": torch.bfloat16}).dtype == "bf16"


def test_a_command_of_trl_trains_the_same_weights_as_ours(command, as_json, llama, data, tmp_path):
    status, _, err = command(
        *f"train --model_name_or_path {llama} --dataset_name {data} --output_dir {tmp_path}/a "
        "--use_peft --lora_r 4 --per_device_train_batch_size 2 --gradient_accumulation_steps 3 "
        "--max_steps 2 --gradient_checkpointing True --packing --samples 0".split()
    )
    assert status == 0
    assert err.count("Gradient checkpointing is automatic") == 1
    ours = {"rank": 4, "batch_size": 6, "max_steps": 2, "samples": 0}
    tunesmith.train(llama, data, output=tmp_path / "b", **ours)
    first, second = (tmp_path / name / "adapter" / "adapter_model.safetensors" for name in "ab")
    assert first.read_bytes() == second.read_bytes()
    line = ["generate", tmp_path / "a", "Who?"]
    assert as_json(*line, "--max-tokens", 3, "--dtype", "float32") == as_json(
        *line, "--max-new-tokens", 3, "--precision", "fp32"
    )


def test_every_unknown_key_is_named_at_once():
    with pytest.raises(ConfigError, match=r"options 'tf32', 'lora_alhpa', 'x0'.* 82 more") as error:
        Settings.parse({"tf32": True, "lora_alhpa": 1} | {f"x{n}": 1 for n in range(100)})
    assert error.value.remedy == "Did you mean 'lora_alpha'?"


def examples(language):
    page = (Path(__file__).parents[2] / "docs/guides/migrating.md").read_text("utf-8")
    return re.findall(rf"```{language}\n(.*?)```", page, re.DOTALL)


def test_the_guides_two_commands_are_the_same_run(typed):
    commands = (text.replace("\\\n", "") for text in list(examples("sh"))[:2])
    theirs, ours = (typed(command.split(maxsplit=2)[2]) for command in commands)
    assert theirs.pop("per_device_batch_size") == ours.pop("batch_size") == 16
    assert theirs == ours


def test_the_guides_config_and_keywords_are_accepted(tmp_path):
    (tmp_path / "c.yaml").write_text(*examples("yaml"))
    call = ast.parse(*examples("python")).body[0].value
    keywords = {keyword.arg: ast.literal_eval(keyword.value) for keyword in call.keywords}
    for settings in (combine(tmp_path / "c.yaml", {}), combine(None, keywords)):
        assert (settings.model.quantize, settings.data.max_length) == ("nf4", 2048)
        assert settings.optimizer.per_device_batch_size == 8


def test_the_aliases_of_transformers_and_peft_are_their_real_names():
    fields = dataclasses.fields(transformers.TrainingArguments)
    real = {field.name: field.default for field in fields} | vars(peft.LoraConfig())
    known = {name: real[name] for name in real.keys() & ALIASES.keys()}
    assert {"r", "lora_alpha", "save_steps", "optim", "adam_beta2"} <= known.keys()
    # Their own defaults are accepted, so a script that spells them out still runs.
    del known["eval_strategy"]  # whose default, `no`, is refused with its remedy
    settings = Settings.parse(known)
    assert (settings.lora.rank, settings.optimizer.epochs, settings.optimizer.betas) == (
        8,
        3,
        [0.9, 0.999],
    )
    assert (settings.optimizer.schedule, settings.optimizer.per_device_batch_size) == ("linear", 8)
