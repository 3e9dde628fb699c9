"""Against mlx-lm itself, through its public functions and its command."""

import json
import sys
import textwrap

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

import tunesmith
from tests import families, tiny
from tests.exporters import mlx_user
from tests.exporters.test_export import peft_adapter
from tests.exporters.test_gguf import CASES, WIDE, lively, save_splitter
from tests.models.weights.test_encodings import mxfp4
from tests.test_remote import hub  # noqa: F401
from tunesmith.cli import main
from tunesmith.errors import ConfigError, ExportError
from tunesmith.exporters.mlx import families as translation
from tunesmith.exporters.mlx import writer
from tunesmith.exporters.mlx.runtime import call

pytest.importorskip("mlx.core")

IDS = np.random.default_rng(0).integers(4, 300, 90).tolist()
ROWS = [{"question": q, "answer": a} for q, a in [("Hello", "the sea"), ("Who?", "a song")]]
THINKING = tiny.CHATML + "{% if add_generation_prompt and enable_thinking %}<think>{% endif %}"

LACKING = {"smolvlm", "qwen4"}
# mlx-lm folds kv_b_proj into other layers, and Falcon-H1's factors into its weights.
MERGED_ONLY = {"deepseek_v3", "glm4_moe_lite", "falcon_h1"}
QUICK = ("qwen3_5_moe", "gpt_oss")


def assert_same_in_mlx(expected, model, adapter=None, ids=IDS):
    with torch.no_grad():
        ours = expected(input_ids=torch.tensor([ids])).logits[0].log_softmax(-1)
    theirs = torch.from_numpy(call(mlx_user.log_probabilities, model, adapter, ids))
    torch.testing.assert_close(theirs, ours, atol=2e-3, rtol=0)


def card_of(folder):
    return (folder / "README.md").read_text()


def reply_by_the_card(folder):
    code = textwrap.dedent(card_of(folder).partition("## Running it")[2]).strip()
    return call(mlx_user.printed, code, folder.parent)


@pytest.fixture(scope="module")
def tuned(tmp_path_factory):
    """A LoRA run with a system prompt and a template of its own, which has learned two answers."""
    folder = tmp_path_factory.mktemp("tuned")
    base = folder / "base"
    tiny.random_model("llama", **WIDE | {"intermediate_size": 128}).save_pretrained(base)
    tiny.save_tokenizer(base, "{% for m in messages %}{{ m.content }}</s>{% endfor %}")
    options = {"max_steps": 60, "learning_rate": 0.005, "samples": 0, "eval_fraction": 0}
    options |= {"chat_template": "chatml", "system": "Be brief.", "preserve": 0}
    return tunesmith.train(base, ROWS, output=folder / "run", precision="fp32", **options)


@pytest.mark.parametrize("quantize", [None, "4bit", "8bit"])
def test_the_card_s_command_answers_and_stops(tuned, tmp_path, told, quantize):
    folder = tuned.export(tmp_path / "my model", to="mlx", quantize=quantize)
    assert reply_by_the_card(folder) == "the sea"
    assert f"In mlx-lm, the {quantize or 'fp32'} export predicts" in told.text
    assert "Be brief" not in card_of(folder)
    weights = load_file(folder / "model.safetensors")
    if quantize:
        packed = weights["model.layers.0.mlp.up_proj.weight"]
        assert packed.nbytes * 8 == 128 * 64 * int(quantize[0])
        assert weights["model.norm.weight"].dtype == torch.bfloat16


def test_experts_are_quantised_too_and_generate(tmp_path, told):
    base = families.save("qwen3_moe", tmp_path / "base", moe_intermediate_size=64)
    folder = tunesmith.export(base, tmp_path / "out", to="mlx", quantize="6bit")
    assert "In mlx-lm, the 6bit export predicts" in told.text
    stack = load_file(folder / "model.safetensors")["model.layers.0.mlp.switch_mlp.up_proj.weight"]
    assert stack.nbytes * 8 == 4 * 64 * 64 * 6
    assert call(mlx_user.printed, "mlx_lm.generate --model out --max-tokens 4", tmp_path)


def test_the_card_s_code_gives_an_adapter_the_prompt_of_training(tuned, tmp_path, told):
    folder = tuned.export(tmp_path / "adapter", to="mlx-adapter")
    assert reply_by_the_card(folder) == "the sea"
    assert "In mlx-lm, the adapter export predicts" in told.text
    for text in (told.text, card_of(folder)):
        assert "leave out the run's own system prompt, template and tokens. The prompts" in text


@pytest.mark.parametrize(
    "options",
    [
        {"lora_alpha": 24, "use_rslora": True, "layers_to_transform": [0]},
        {"rank_pattern": {"v_proj": 2}, "alpha_pattern": {"q_proj": 3}},
        {"use_dora": True, "target_modules": ["o_proj", "up_proj"]},
    ],
    ids=["rslora", "patterns", "dora"],
)
def test_an_adapter_adds_in_mlx_lm_what_it_adds_in_peft(tmp_path, told, options):
    base = lively(tmp_path / "base", "llama", eos_token_id=[1, 3])
    adapted = peft_adapter(base, tmp_path / "peft", **options)
    with torch.no_grad():
        for name, weight in adapted.named_parameters():
            weight.mul_(1.3 if "magnitude" in name else 1)
    adapted.save_pretrained(tmp_path / "peft")
    assert_same_in_mlx(
        adapted, base, tunesmith.export(tmp_path / "peft", tmp_path / "out", to="mlx-adapter")
    )
    assert "base model's tokenizer" not in told.text


@pytest.mark.parametrize(
    ("options", "refusal"),
    [
        ({"quantize": "nf4"}, "NF4"),
        ({"add_tokens": ["<ferry>"]}, "trained embeddings"),
        ({"method": "full"}, "a whole model"),
    ],
)
def test_what_an_adapter_cannot_hold_is_merged_instead(train, tmp_path, options, refusal):
    base = lively(tmp_path / "base", "llama", intermediate_size=128)
    rows = [row | {"answer": "<ferry>"} for row in tiny.questions(4)]
    run = train(model=base, rows=rows, precision="fp32", max_steps=2, **options)
    with pytest.raises(ExportError, match=f"(?s){refusal}.*--to mlx"):
        run.export(tmp_path / "out", to="mlx-adapter")
    merged = tiny.load_stock(run.export(tmp_path / "hf", check=False))
    assert_same_in_mlx(merged, run.export(tmp_path / "out", to="mlx"))


@pytest.mark.parametrize(
    "name",
    [pytest.param(n, marks=() if n in QUICK else pytest.mark.slow) for n in families.FAMILIES],
)
@pytest.mark.filterwarnings("ignore:Casting complex")
def test_a_family_has_the_log_probabilities_of_transformers(name, train, tmp_path, monkeypatch):
    tiny.require("transformers", "5.27", "lacks some of these families")
    base = tmp_path / "base"
    if name == "gpt_oss":
        mxfp4(base)  # as it is published
    else:
        families.save(name, base, torch.float32)
    if name in LACKING:
        with pytest.raises(ExportError, match=r"mlx-lm has no \w+ models"):
            tunesmith.export(base, tmp_path / "mlx", to="mlx")
        return
    run = train(model=base, precision="fp32", max_steps=2, warmup=0, eval_fraction=0)
    merged = families.load(name, run.export(tmp_path / "hf", dtype="fp32", check=False))
    folder = run.export(tmp_path / "mlx", to="mlx", dtype="fp32", check=False)
    assert ("ignores this model's sliding window" in card_of(folder)) == (name == "gemma2")
    ids = IDS[:24] if name == "gemma2" else IDS
    assert_same_in_mlx(merged, folder, ids=ids)

    # mlx-lm reads the files that were published, and not all that transformers 5 saves. So the
    # adapter is exported for a converted base, as from mlx-community.
    converted = tunesmith.export(base, tmp_path / "converted", to="mlx", dtype="fp32", check=False)
    if name != "gpt_oss":
        monkeypatch.setattr(
            writer, "call", lambda f, *a: call(f, *(converted if x == base else x for x in a))
        )
    if name in MERGED_ONLY:
        with pytest.raises(ExportError, match=r"(?s)has no layer .*--to mlx"):
            run.export(tmp_path / "adapter", to="mlx-adapter")
    else:
        adapter = run.export(tmp_path / "adapter", to="mlx-adapter", check=False)
        assert_same_in_mlx(merged, converted, adapter, ids)


def test_mlx_lm_s_own_default_for_thinking_does_not_change_the_prompt(tmp_path):
    tiny.random_model("llama").save_pretrained(tmp_path / "m")
    tiny.save_tokenizer(tmp_path / "m", THINKING, extra=["<think>", "</think>"])
    folder = tunesmith.export(tmp_path / "m", tmp_path / "out", to="mlx")
    code = """if True:
        import json, mlx_lm
        chat = [{"role": "user", "content": "Hi"}]
        for folder in ("m", "out"):
            render = mlx_lm.load(folder)[1].apply_chat_template
            print(json.dumps(render(chat, add_generation_prompt=True, tokenize=False)))
    """
    unpinned, pinned = map(json.loads, call(mlx_user.printed, code, tmp_path).splitlines())
    assert pinned == "<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n"
    assert unpinned == pinned + "<think>"
    assert "ignores enable_thinking" in card_of(folder)


@pytest.mark.parametrize("quantize", [None, "4bit"])
def test_a_setting_that_mlx_lm_ignores_is_caught_and_nothing_is_left(tmp_path, quantize):
    rope = {"rope_type": "linear", "factor": 4.0, "rope_theta": 500.0}  # not in its Mixtral
    base = lively(tmp_path / "base", "mixtral", rope_parameters=rope, sliding_window=None)
    with pytest.raises(ExportError, match=r"(?s)not the trained model.*--to gguf"):
        tunesmith.export(base, tmp_path / "out", to="mlx", quantize=quantize)
    assert [path.name for path in tmp_path.iterdir()] == ["base"]


def test_longrope_is_exact_up_to_the_original_context_and_the_card_says_so(tmp_path):
    base = lively(tmp_path / "base", "phi3", **CASES["phi3-long"][1])
    folder = tunesmith.export(base, tmp_path / "out", to="mlx")
    assert_same_in_mlx(tiny.load_stock(base), folder, ids=IDS[:64])
    assert "LongRoPE factors, so past 64 tokens" in card_of(folder)


def test_a_wrong_adapter_is_caught(tuned, tmp_path, monkeypatch):
    parts = translation._text_parts
    monkeypatch.setattr(translation, "_text_parts", lambda *a: list(parts(*a))[:7])
    with pytest.raises(ExportError, match="not the trained model"):
        tuned.export(tmp_path / "out", to="mlx-adapter")


def test_a_tokenizer_that_mlx_lm_would_rebuild_otherwise_is_caught(tmp_path):
    tiny.random_model("qwen2", use_sliding_window=False).save_pretrained(tmp_path / "m")
    save_splitter(tmp_path / "m", ["gpt-2"], whole_words=False)
    with pytest.raises(ExportError, match="other token ids"):
        tunesmith.export(tmp_path / "m", tmp_path / "out", to="mlx")


def test_code_that_a_config_names_is_neither_run_nor_passed_on(tmp_path):
    base = tiny.save_model(tmp_path / "base")
    (base / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    config = json.loads((base / "config.json").read_text()) | {"model_file": "own.py"}
    (base / "config.json").write_text(json.dumps(config))
    assert_same_in_mlx(tiny.load_stock(base), tunesmith.export(base, tmp_path / "out", to="mlx"))
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("kind", ["mlx", "mlx-adapter"])
def test_an_upload_is_whole_and_names_no_local_path(hub, tuned, kind):  # noqa: F811
    tuned.export("hf://someone/tuned", to=kind, check=False, allow_failed=True)
    files = hub["someone/tuned"]["files"]
    assert b"library_name: mlx" in files["README.md"]
    assert {"model.safetensors", "adapters.safetensors"} & {*files}
    assert [name for name in files if str(tuned.path.parent).encode() in files[name]] == []


def test_only_an_earlier_export_is_replaced_and_stdout_stays_json(tuned, tmp_path, capfd):
    command = ["export", str(tuned.path), "-o", str(tmp_path / "out"), "--no-check", "--json"]
    assert main([*command, "--to", "mlx", "--quantize", "4bit"]) == 0
    assert "model.safetensors" in json.loads(capfd.readouterr().out)["files"]
    assert main([*command, "--to", "mlx-adapter"]) == 2
    assert main([*command, "--to", "mlx-adapter", "--overwrite"]) == 0
    assert not (tmp_path / "out/model.safetensors").exists()


@pytest.mark.parametrize(
    ("kind", "quantize", "remedy"),
    [("mlx", "q4_0", "4bit"), ("gguf", "4bit", "q4_k_m"), ("mlx-adapter", "4bit", "--to mlx")],
)
def test_a_type_for_another_format_is_refused(llama, tmp_path, kind, quantize, remedy):
    with pytest.raises(ConfigError, match=remedy):
        tunesmith.export(llama, tmp_path / "out", to=kind, quantize=quantize)


def test_without_mlx_lm_the_error_says_how_to_install_it(llama, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "mlx_lm", None)
    with pytest.raises(ExportError, match=r'pip install "mlx-lm\[cpu\]"'):
        tunesmith.export(llama, tmp_path / "out", to="mlx")
