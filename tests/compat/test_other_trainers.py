import json
import re

import pytest
import yaml

import tunesmith
from tests import tiny
from tunesmith.errors import ConfigError

AXOLOTL = {
    "base_model": "org/model",
    "datasets": [{"path": "chats.jsonl", "type": "chat_template"}],
    "learning_rate": "2e-4",
}
LORA = {"adapter": "qlora", "load_in_4bit": True, "lora_r": 4, "lora_alpha": 16}
FACTORY = {"model_name_or_path": "org/model", "template": "qwen", "dataset": "faq"}
INFO = {
    "faq": {"file_name": "faq.jsonl", "columns": {"prompt": "q", "response": "a"}},
    "hub": {"hf_hub_url": "org/chats", "formatting": "sharegpt", "tags": {"user_tag": "client"}},
    "plain": {"hf_hub_url": "org/chats"},
    "sampled": {"hf_hub_url": "org/chats", "num_samples": 5},
}


def of_chats(**keys):
    return AXOLOTL | {"datasets": [AXOLOTL["datasets"][0] | keys]}


@pytest.fixture
def imported(tmp_path):
    (tmp_path / "data").mkdir()
    (tmp_path / "data/dataset_info.json").write_text(json.dumps(INFO, indent="\t"))
    (tmp_path / "examples").mkdir()

    def run(config, **options):
        (path := tmp_path / "examples/theirs.yaml").write_text(yaml.safe_dump(config))
        return tunesmith.import_config(path, tmp_path / "out.yaml", overwrite=True, **options)

    return run


def changing(result):
    return {one.key for one in result.dropped if one.changes_result}


def test_an_axolotl_config_trains_as_it_says(imported, llama, data, tmp_path):
    own = {"base_model": str(llama), "datasets": [{"path": str(data), "type": "chat_template"}]}
    own |= {"micro_batch_size": 2, "gradient_accumulation_steps": 5, "num_epochs": 2, "bf16": True}
    own |= {"lora_target_modules": r"model.layers.[\d]+.self_attn.(q|v)_proj", "wandb_name": None}
    result = imported(AXOLOTL | LORA | own | {"adapter": "lora", "load_in_4bit": False})
    assert [(one.key, one.changes_result) for one in result.dropped] == [("bf16", False)]
    run = tunesmith.train(config=result.output, output=tmp_path / "run", samples=0)
    adapter = json.loads((run.path / "adapter/adapter_config.json").read_text())
    assert [adapter[k] for k in ("r", "lora_alpha", "target_modules")] == [
        4,
        16,
        ["q_proj", "v_proj"],
    ]
    assert run.summary.steps == 6  # twice 22 examples, in tens


def test_a_llama_factory_config_reads_its_dataset_by_the_description(imported, llama, tmp_path):
    rows = [{"q": row["question"], "a": row["answer"]} for row in tiny.questions(16)]
    tiny.write_rows(tmp_path / "data/faq.jsonl", rows)
    result = imported(FACTORY | {"model_name_or_path": str(llama)})
    run = tunesmith.train(config=result.output, output=tmp_path / "run", samples=0)
    assert run.summary.steps == 6  # its defaults: three epochs, in eights
    wanted = {"rank": 8, "alpha": 16, "learning_rate": 5e-5, "schedule": "linear", "warmup": 0}
    assert wanted.items() <= yaml.safe_load((run.path / "config.yaml").read_text()).items()


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        (AXOLOTL, {"method": "full", "max_length": 512, "eval_fraction": 0, "epochs": 1}),
        (AXOLOTL | LORA, {"method": "lora", "quantize": "nf4", "learning_rate": 2e-4}),
        (AXOLOTL | {"rl": "orpo", "orpo_alpha": 0.3}, {"objective": "orpo", "beta": 0.3}),
        (AXOLOTL | {"wandb_project": "sea"}, {"report_to": ["wandb"], "project": "sea"}),
        (AXOLOTL | {"lr_scheduler": "constant", "warmup_steps": 9}, {"warmup": 0}),
        (
            AXOLOTL | {"datasets": [{"path": "a/b", "data_files": "c.json", "type": "completion"}]},
            {"data": ["hf://datasets/a/b/c.json"], "text_column": "text"},
        ),
        (FACTORY | {"stage": "dpo", "pref_loss": "simpo"}, {"objective": "simpo", "beta": 0.1}),
        (AXOLOTL | {"rl": "simpo", "cpo_alpha": 0}, {"objective": "simpo", "beta": 0.1}),
        (AXOLOTL | {"rl": "dpo", "rl_beta": 0.3, "trl": {"beta": 0.2}}, {"beta": 0.2}),
        (AXOLOTL | {"curriculum_sampling": True}, {"shuffle": False, "preserve": 0}),
        (
            of_chats(roles_to_train=["assistant"], roles={"user": ["human"]}, shards=None),
            {"epochs": 1},
        ),
        (FACTORY | {"dataset": "plain", "max_samples": 9}, {"split": "train[:9]"}),
        (FACTORY | {"stage": "pt"}, {"text_column": "q"}),
        (FACTORY | {"quantization_bit": 4, "lora_rank": 5}, {"quantize": "nf4", "alpha": 10}),
    ],
)
def test_keys_and_defaults_carry_over(imported, theirs, ours):
    assert ours.items() <= imported(theirs).config.items()


def test_what_changes_the_result_is_never_dropped_quietly(imported, tmp_path):
    keys = {"sample_packing": True, "neftune_noise_alpha": 5, "optimizer": "muon", "new\nkey": 1}
    keys |= {"plugins": ["my.Plugin"], "lora_target_modules": r".*\.(3|7)\.self_attn\.(q|k)_proj"}
    dataset = {"path": "a.json", "type": "alpaca", "roles_to_train": ["user"]}
    result = imported(AXOLOTL | LORA | keys | {"datasets": [dataset], "relora": False}, as_is=True)
    assert changing(result) == {*keys, "datasets[0].type", "datasets[0].roles_to_train"}
    text = (tmp_path / "out.yaml").read_text()
    assert text.count("# Not imported: ") == 8
    assert yaml.safe_load(text) == {"format": 1} | result.config

    result = imported(FACTORY | {"dataset": "hub", "quantization_bit": 8}, as_is=True)
    assert changing(result) == {"template", "quantization_bit", "hub.tags.user_tag"}


@pytest.mark.parametrize(
    ("theirs", "key"),
    [
        (of_chats(roles_to_train=["user", "assistant"]), "datasets[0].roles_to_train"),
        (of_chats(roles_to_train=[]), "datasets[0].roles_to_train"),
        (of_chats(train_on_eos="none"), "datasets[0].train_on_eos"),
        (of_chats(roles={"user": ["gpt"]}), "datasets[0].roles.user"),
        (of_chats(shards=10), "datasets[0].shards"),
        (AXOLOTL | {"rl": "simpo"}, "cpo_alpha"),
        (AXOLOTL | {"rl": "simpo", "cpo_alpha": 0.5}, "cpo_alpha"),
        (AXOLOTL | {"unfrozen_parameters": ["lm_head"]}, "unfrozen_parameters"),
        (FACTORY | {"mask_history": True}, "mask_history"),
        (FACTORY | {"enable_thinking": False}, "enable_thinking"),
        (FACTORY | {"stage": "dpo", "pref_ftx": 0.1}, "pref_ftx"),
        (FACTORY | {"dataset": "sampled"}, "sampled.num_samples"),
    ],
)
def test_a_key_that_decides_what_is_learned_stops_the_import(imported, theirs, key, tmp_path):
    with pytest.raises(ConfigError, match=rf"(?s)\n  {re.escape(key)}: .*--as-is"):
        imported(theirs)
    assert not (tmp_path / "out.yaml").exists()
    assert [one.key for one in imported(theirs, as_is=True).dropped if one.stops_import] == [key]


def test_max_samples_stops_the_import_only_if_a_file_has_more(imported, tmp_path):
    tiny.write_rows(tmp_path / "data/faq.jsonl", [{"q": "Q", "a": "A"}] * 4)
    assert "max_samples" not in changing(imported(FACTORY | {"max_samples": 4}))
    with pytest.raises(ConfigError, match=r"max_samples: .*its first 3"):
        imported(FACTORY | {"max_samples": 3})


@pytest.mark.parametrize(
    ("theirs", "message"),
    [
        (AXOLOTL | {"rl": "ebft"}, "rl cannot be"),
        (AXOLOTL | {"reward_model": True}, "no reward model"),
        (
            AXOLOTL | {"datasets": [{"path": "a", "split": "b"}, {"path": "c"}]},
            "differ in their split",
        ),
        (AXOLOTL | {"micro_batch_size": "two"}, "micro_batch_size cannot be"),
        (FACTORY | {"finetuning_type": "freeze"}, "lora or full"),
        (FACTORY | {"dataset": "fak"}, "Did you mean 'faq'"),
    ],
)
def test_another_kind_of_run_is_refused(imported, theirs, message, tmp_path):
    with pytest.raises(ConfigError, match=message):
        imported(theirs)
    assert not (tmp_path / "out.yaml").exists()


@pytest.mark.parametrize(("theirs", "tool"), [(AXOLOTL, "Axolotl"), (FACTORY, "LLaMA-Factory")])
def test_train_says_whose_config_it_is(theirs, tool, tmp_path):
    (path := tmp_path / "theirs.yaml").write_text(yaml.safe_dump(theirs))
    with pytest.raises(ConfigError, match=f"a config of {tool}.\n.*import-config"):
        tunesmith.train(config=path)
