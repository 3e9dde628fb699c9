import pytest

from tunesmith.config import GenerateOptions, Settings, TeachSettings, combine
from tunesmith.errors import ConfigError


def test_flags_beat_the_file_and_the_file_beats_defaults(tmp_path):
    text = "rank: 8\nLearning-Rate: 1e-4\nbatch_size: auto\ndata: a.jsonl\nshuffle: no\nalpha: 4\n"
    text += "precision: BF16\n"
    (tmp_path / "c.yaml").write_bytes(text.replace("\n", "\r\n").encode("utf-16"))
    settings = combine(tmp_path / "c.yaml", {"rank": 2, "alpha": None})
    assert settings.flat(exclude_defaults=True) == {
        "rank": 2,
        "alpha": 4,
        "learning_rate": 1e-4,
        "data": ["a.jsonl"],
        "shuffle": False,
        "precision": "bf16",
    }


ALIAS_BOMB = "rank:\n- &a0 [x, x, x, x]\n" + "".join(
    f"- &a{n + 1} [*a{n}, *a{n}, *a{n}, *a{n}]\n" for n in range(30)
)
MERGE_BOMB = "architecture:\n  a0: &a0 {x: 1}\n" + "".join(
    f"  a{n + 1}: &a{n + 1} {{<<: [*a{n}, *a{n}, *a{n}]}}\n" for n in range(30)
)
LONG_TEXT_BOMB = f"system: &a {'x' * 10_000}\ndata: [{'*a,' * 1000}]"
ALIAS_CHAIN = "data:\n- &a0 [x]\n" + "".join(f"- &a{n + 1} [*a{n}]\n" for n in range(200))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (
            "learning_rat: 1",
            r"c.yaml: unknown option 'learning_rat'.\nDid you mean 'learning_rate'",
        ),
        ("rank: 0", "c.yaml: rank cannot be 0"),
        ("warmup: 1.5", "whole number of steps"),
        ("learning_rate: .nan", "finite"),
        ("rank: 1\n  x: [", "c.yaml, line 2: not valid YAML"),
        ("- rank", "not a mapping"),
        ("format: 99", "Upgrade tunesmith"),
        ("rank: !!python/object/apply:os.getpid []", "not valid YAML"),
        ("rank: !!int ''", "not valid YAML"),
        ("rank: !!timestamp x", "not valid YAML"),
        pytest.param("rank: 0x" + "f" * 5000, "not valid YAML", id="long integer"),
        pytest.param("#" * 2**21, "too large", id="huge"),
        pytest.param("rank: " + "[" * 5000, "not valid YAML", id="deep"),
        pytest.param(ALIAS_BOMB, r"line \d+: too large", id="aliases"),
        pytest.param(MERGE_BOMB, "too large", id="merge keys"),
        pytest.param(LONG_TEXT_BOMB, "too large", id="repeated text"),
        pytest.param(ALIAS_CHAIN, "nested too deeply", id="deep through aliases"),
        pytest.param("architecture: &a {x: *a}", "too large", id="endless"),
    ],
)
def test_a_bad_config_names_the_file_and_the_fault(tmp_path, text, message):
    (tmp_path / "c.yaml").write_text(text)
    with pytest.raises(ConfigError, match=message):
        combine(tmp_path / "c.yaml", {})


@pytest.mark.parametrize("value", ["q_proj,v_proj", "q_proj v_proj", ("q_proj", "v_proj")])
def test_target_modules_may_be_a_list_or_a_string(value):
    assert Settings.parse({"target_modules": value}).lora.target_modules == ["q_proj", "v_proj"]


def test_the_shared_alias_bomb_is_refused(shared):
    with pytest.raises(ConfigError, match="aliases"):
        combine(shared / "cases" / "config_aliases.yaml", {})


def test_a_config_may_use_yaml_aliases_and_merge_keys(tmp_path):
    text = "data: &files [a.csv, b.csv]\neval_data: *files\nphases:\n"
    text += "- &first {curve: linear, steps: 2, start: 0, end: 1}\n- {<<: *first, steps: 3}\n"
    (tmp_path / "c.yaml").write_text(text)
    settings = combine(tmp_path / "c.yaml", {})
    assert settings.evaluation.data == ["a.csv", "b.csv"]
    assert [(phase.steps, phase.end) for phase in settings.optimizer.phases] == [(2, 1), (3, 1)]


def test_a_config_that_never_ends_is_refused():
    with pytest.raises(ConfigError, match="too large"):
        combine("/dev/zero", {})


NUMBERS = [
    (kind, name)
    for kind in (TeachSettings, GenerateOptions)
    for name, field in kind.fields().items()
    if field.annotation in (int, float, int | None, float | None)
]


@pytest.mark.parametrize("value", [float("nan"), float("inf"), "-inf", -3, True])
def test_no_option_takes_what_is_not_a_usable_number(value):
    for kind, name in NUMBERS:
        with pytest.raises(ConfigError, match=f"{name} cannot be"):
            kind.parse({name: value})


@pytest.mark.parametrize("value", [1e308, 10**400, 1e-320], ids=["huge", "huge integer", "tiny"])
def test_training_refuses_numbers_beyond_fp32(value):
    names = {name for _, name in NUMBERS if name in Settings.fields()} - {"max_grad_norm"}
    for values in [*({name: value} for name in names), {"weights": [1, value]}]:
        with pytest.raises(ConfigError, match=f"{next(iter(values))} cannot be"):
            Settings.parse(values)


def test_the_usual_ways_to_say_no_limit_are_accepted():
    values = {"max_length": int(1e30), "max_steps": 2**63 - 1, "max_grad_norm": 1e308}
    assert Settings.parse(values).flat(exclude_defaults=True) == values
