"""Against llama.cpp itself, through its programs and not through tunesmith's client."""

import json
import os
import sys
from functools import partial

import gguf
import numpy as np
import pytest
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from markdown_it import MarkdownIt
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers, trainers

import tunesmith
from tests import servers, tiny
from tests.servers import post
from tunesmith.cli import main
from tunesmith.errors import ExportError
from tunesmith.exporters.gguf import tensors, vocabulary

PROBE = "Hello,  WORLD's end!\n\n\ndef f(x):\n\tif x:\n        return 1234567 + 3.14\n\n"
PROBE += "你好世界 🙂👍🏽 café "
WIDE = {"hidden_size": 64, "intermediate_size": 96, "head_dim": 16, "initializer_range": 0.1}
NO_WINDOW = {"sliding_window": None}
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
LONG = {"rope_type": "longrope", "short_factor": [1.1] * 6, "long_factor": [1.0, 2, 3, 4, 5, 6]}
GEMMA3 = {
    "full_attention": {"rope_type": "linear", "factor": 4.0, "rope_theta": 9e4},
    "sliding_attention": {"rope_type": "default", "rope_theta": 300.0},
}


def rope(**values):
    return {
        "rope_parameters": {"rope_theta": 500.0, "original_max_position_embeddings": 64, **values}
    }


CASES = {
    "llama": ("llama", {"attention_bias": True, "mlp_bias": True, "head_dim": 32}),
    "llama3": ("llama", {"tie_word_embeddings": False, **rope(**LLAMA3)}),
    "mistral": ("mistral", NO_WINDOW),
    "qwen2": ("qwen2", {"use_sliding_window": False, "layer_types": None}),
    "qwen3-yarn": ("qwen3", {"head_dim": 32, **rope(rope_type="yarn", factor=4.0)}),
    "gemma2": ("gemma2", {"sliding_window": 40, "query_pre_attn_scalar": 9}),
    "gemma3": ("gemma3_text", {"sliding_window": 40, "rope_parameters": GEMMA3}),
    "phi3": ("phi3", NO_WINDOW),
    "phi3-long": (
        "phi3",
        NO_WINDOW
        | {"original_max_position_embeddings": 64}
        | rope(**LONG, partial_rotary_factor=0.75),
    ),
}


def lively(folder, family, **changes):
    """No norm or bias is at its neutral value, where a fault would not show."""
    model = tiny.random_model(family, **WIDE | changes)
    with torch.no_grad():
        for weight in (weight for weight in model.parameters() if weight.ndim == 1):
            weight.add_(torch.randn_like(weight), alpha=0.2)
    model.save_pretrained(folder)
    return tiny.save_tokenizer(folder)


@pytest.fixture
def without_llama_cpp(monkeypatch):
    monkeypatch.setenv("PATH", os.defpath)


@pytest.mark.parametrize("case", CASES)
def test_llama_cpps_logits_on_a_long_prompt_are_transformers(train, tmp_path, case):
    servers.program("llama-server")
    family, changes = CASES[case]
    run = train(model=lively(tmp_path / "base", family, **changes), max_steps=2, max_length=60)
    file = run.export(tmp_path / "m.gguf", dtype="f32", check=case != "phi3-long")
    ids = np.random.default_rng(0).integers(4, 300, 230).tolist()
    with servers.llama_server(
        file, "-c", "256", "-np", "1", "-ctk", "f32", "-ctv", "f32", "-fa", "off"
    ) as url:
        found = post(
            f"{url}/completion", prompt=ids, n_predict=1, n_probs=448, logit_bias=[[70, 1e4]]
        )
    theirs = {t["id"]: t["logprob"] for t in found["completion_probabilities"][0]["top_logprobs"]}
    with torch.no_grad():
        model = tiny.load_stock(run.export(tmp_path / "hf", check=False))
        ours = model(torch.tensor([ids])).logits[0, -1].log_softmax(-1)
    torch.testing.assert_close(
        torch.tensor([theirs[n] for n in range(448)]), ours, atol=3e-3, rtol=0
    )


def save_splitter(folder, steps, whole_words):
    tokenizer = Tokenizer(models.BPE(ignore_merges=whole_words))
    parts = {"digits": pre_tokenizers.Digits(individual_digits=True)}
    splits = [
        parts.get(s) or pre_tokenizers.Split(Regex(s), "isolated") for s in steps if s != "gpt-2"
    ]
    last = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex="gpt-2" in steps)
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.decoder = decoders.ByteLevel()
    # Merges are learned across all borders, so that a wrong border changes the ids.
    options = {
        "special_tokens": tiny.SPECIAL,
        "initial_alphabet": last.alphabet(),
        "max_token_length": 4,
    }
    trainer = trainers.BpeTrainer(vocab_size=440, show_progress=False, **options)
    tokenizer.train_from_iterator([PROBE, "aB's/\n12 345 \n x"], trainer)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([*splits, last])
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, eos_token="</s>"
    ).save_pretrained(folder)


@pytest.mark.parametrize(
    "kind", [*dict.fromkeys(vocabulary.SPLITTERS.values()), "pieces", "legacy"]
)
def test_llama_cpp_splits_text_as_the_tokenizer_does(tmp_path, kind):
    servers.program("llama-server")
    tiny.random_model("llama").save_pretrained(tmp_path / "m")
    if kind in ("pieces", "legacy"):
        tiny.save_tokenizer(tmp_path / "m", None, kind=kind, start=True)
    else:
        save_splitter(
            tmp_path / "m", *next(k for k, name in vocabulary.SPLITTERS.items() if name == kind)
        )
    source = Tokenizer.from_file(str(tmp_path / "m/tokenizer.json"))
    file = tunesmith.export(tmp_path / "m", tmp_path / "m.gguf", check=False)
    with servers.llama_server(file) as url:

        @settings(max_examples=25)
        @given(
            st.lists(
                st.sampled_from([*PROBE.split(" "), "aB", "'s", "/", "12", " ", "\n", "the"]),
                max_size=9,
            )
        )
        def splits_alike(parts):
            text = PROBE + "".join(parts)
            assert (
                post(f"{url}/tokenize", content=text, add_special=True)["tokens"]
                == source.encode(text).ids
            )

        splits_alike()


ODD_TEXT = 'It\'s\r# 1\n\n\x1b[2J7 \\n $HOME """ {{ caf\xe9\xa0!\u200d\u2028\U000e0067.'


@pytest.fixture(scope="module")
def tuned(tmp_path_factory):
    """A base model with no template, which has learned ChatML and three answers."""
    folder = tmp_path_factory.mktemp("tuned")
    tiny.random_model(
        "llama", **WIDE | {"hidden_size": 256, "intermediate_size": 256}
    ).save_pretrained(folder / "base")
    tiny.save_tokenizer(folder / "base", None, start=True)
    (folder / "base/README.md").write_text("---\nlicense: apache-2.0\n---\n")
    rows = [
        {"question": f"Who is {str(n) * 4}?", "answer": a}
        for n, a in enumerate(["the sea", "a song", "moon"])
    ]
    options = {
        "method": "full",
        "max_steps": 80,
        "learning_rate": 0.002,
        "samples": 0,
        "eval_data": rows,
    }
    options |= {"chat_template": "chatml", "system": 'Say "{{ .Prompt }}""".'}
    return tunesmith.train(folder / "base", rows, output=folder / "run", **options), rows


@pytest.mark.parametrize("quantize", [None, "q8_0", "q4_k_m"])
def test_it_answers_and_stops_in_llama_cpp(tuned, tmp_path, told, quantize):
    (run, rows), _ = tuned, servers.program("llama-quantize")
    folder = run.export(tmp_path / "my model", to="gguf", quantize=quantize)
    assert f"In llama.cpp, the {quantize or 'fp16'} export predicts" in told.text
    kinds = {t.tensor_type.name for t in gguf.GGUFReader(folder / "my-model.gguf").tensors}
    assert {None: "F16", "q8_0": "Q8_0", "q4_k_m": "Q4_K"}[quantize] in kinds
    with servers.llama_server(folder / "my-model.gguf", "--jinja") as url:
        for row in rows:
            turns = [("system", 'Say "{{ .Prompt }}""".'), ("user", row["question"])]
            messages = [{"role": role, "content": content} for role, content in turns]
            (choice,) = post(
                f"{url}/v1/chat/completions", messages=messages, temperature=0, max_tokens=20
            )["choices"]
            assert (choice["message"]["content"], choice["finish_reason"]) == (
                row["answer"],
                "stop",
            )


def test_it_answers_and_stops_in_ollama_with_the_prompt_of_training(tuned, train, tmp_path):
    (run, rows), _ = tuned, servers.program("ollama")
    run.export(tmp_path / "m.gguf", check=False)
    with servers.ollama(tmp_path) as ollama:
        ollama.create(tmp_path / "Modelfile")
        for row in rows:
            reply = ollama.chat([{"role": "user", "content": row["question"]}])
            assert (reply["message"]["content"], reply["done_reason"]) == (row["answer"], "stop")
        turns = [("system", "S"), ("user", "A"), ("assistant", "B"), ("user", "C")]
        stock = transformers.AutoTokenizer.from_pretrained(run.path / "model")
        messages = [{"role": role, "content": content} for role, content in turns]
        text = stock.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
        assert "<s>" + ollama.prompt(messages) == text
        ids = stock.encode(text, add_special_tokens=False)
        assert ollama.chat(messages)["prompt_eval_count"] == len(ids)

        train(system=ODD_TEXT).export(tmp_path / "m.gguf", check=False, overwrite=True)
        ollama.create(tmp_path / "Modelfile")
        assert ODD_TEXT in ollama.prompt(messages[1:2])


def test_tools_and_reasoning_work_in_ollama(train, tmp_path):
    servers.program("ollama")
    shape = {
        "type": "object",
        "properties": {"to": {"type": "string", "enum": ["a", "b"]}},
        "required": ["to"],
    }
    tools = [
        {"type": "function", "function": {"name": n, "description": "Go", "parameters": shape}}
        for n in ("sail", "row")
    ]
    calls = [{"type": "function", "function": {"name": "sail", "arguments": {"to": "a"}}}]
    messages = [
        {"role": "user", "content": "Go"},
        {"role": "assistant", "content": "", "tool_calls": calls},
        {"role": "tool", "content": "ok"},
        {"role": "assistant", "content": "There", "reasoning_content": "So"},
    ]
    base = lively(tmp_path / "base", "llama", max_position_embeddings=1024)
    options = {
        "method": "full",
        "max_steps": 70,
        "batch_size": 1,
        "eval_fraction": 0,
        "chat_template": "builtin",
    }
    run = train(model=base, rows=[{"messages": messages, "tools": tools}], **options)
    run.export(tmp_path / "m.gguf", check=False)
    stock = transformers.AutoTokenizer.from_pretrained(run.path / "model")
    with servers.ollama(tmp_path) as ollama:
        ollama.create(tmp_path / "Modelfile")
        chat = partial(ollama.chat, most=120, tools=tools)
        twice = [
            {"role": "system", "content": "S"},
            messages[0],
            messages[1] | {"tool_calls": 2 * calls},
            *2 * messages[2:3],
        ]
        for turns in (
            messages[:1],
            messages[:3],
            twice,
            [*twice, {"role": "assistant", "content": "A"}, messages[0]],
        ):
            text = stock.apply_chat_template(
                turns, tools, add_generation_prompt=True, tokenize=False
            )
            assert ollama.prompt(turns, tools=tools) == text
        (call,) = chat(messages[:1])["message"]["tool_calls"]
        assert (call["function"]["name"], call["function"]["arguments"]) == ("sail", {"to": "a"})
        reply = chat(messages[:3])["message"]
        assert (reply["thinking"].strip(), reply["content"]) == ("So", "There")


@pytest.mark.parametrize("family", ["llama", "gemma3_text"])
@pytest.mark.parametrize("options", [{"dtype": "bf16"}, {"quantize": "q8_0"}])
def test_without_llama_cpp_the_file_is_still_run(
    train, tmp_path, told, without_llama_cpp, monkeypatch, family, options
):
    monkeypatch.setattr(tensors, "BLOCK_VALUES", 1000)
    run = train(model=lively(tmp_path / "base", family))
    run.export(tmp_path / "m.gguf", **options)
    assert f"In transformers, the {next(iter(options.values()))} export predicts" in told.text
    with pytest.raises(ExportError, match="llama-quantize"):
        run.export(tmp_path / "k.gguf", quantize="q4_k_m")


@pytest.mark.parametrize("fault", ["rows", "splitting", "template", "tensor"])
def test_a_wrong_file_is_caught_and_nothing_is_left(tuned, tmp_path, monkeypatch, fault):
    from dataclasses import replace

    from tunesmith.exporters.gguf import writer

    servers.program("llama-server")
    values, entries = writer._values, tensors.of_text_model
    changes = {
        "splitting": {"tokenizer.ggml.merges": ["a b"]},
        "template": {"tokenizer.chat_template": tiny.CHATML.replace("\n", " ")},
    }
    spoil = {
        "rows": lambda found: [replace(entry, paired=None, scale=-1.0) for entry in found],
        "tensor": lambda found: found[:-1],
    }
    monkeypatch.setattr(writer, "_values", lambda *a: values(*a) | changes.get(fault, {}))
    monkeypatch.setattr(tensors, "of_text_model", lambda *a: spoil.get(fault, list)(entries(*a)))
    said = {
        "rows": "not the trained",
        "splitting": "splits",
        "template": "prompt",
        "tensor": "cannot load",
    }
    with pytest.raises(ExportError, match=said[fault]):
        tuned[0].export(tmp_path / "m.gguf")
    assert not list(tmp_path.iterdir())


def test_only_an_earlier_export_is_replaced(llama, tmp_path, without_llama_cpp, capsys):
    def export(name, *flags):
        return main(
            ["export", str(llama), "-o", str(tmp_path / name), "--no-check", "--json", *flags]
        )

    (tmp_path / "theirs.gguf").write_text("GGUF")
    (tmp_path / "a.md").write_text("notes")
    assert [export("a.gguf"), export("b.gguf"), export("a.gguf", "--overwrite")] == [0, 0, 0]
    assert json.loads(capsys.readouterr().out.splitlines()[0])["files"] == ["a.gguf"]
    assert [export("a.gguf"), export("theirs.gguf", "--overwrite")] == [2, 2]
    assert "FROM ./a.gguf" in (tmp_path / "Modelfile").read_text()
    assert "FROM ./b.gguf" in (tmp_path / "b.Modelfile").read_text()
    assert [(tmp_path / name).read_text() for name in ("theirs.gguf", "a.md")] == ["GGUF", "notes"]


def test_a_dtype_that_q8_0_overrides_gets_a_message(llama, tmp_path, told):
    tunesmith.export(llama, tmp_path / "m.gguf", quantize="q8_0", dtype="bf16", check=False)
    assert "--dtype bf16 is ignored" in told.text


def test_a_file_name_that_would_add_a_line_to_the_modelfile_is_refused(llama, tmp_path):
    with pytest.raises(ExportError, match="control character"):
        tunesmith.export(llama, tmp_path / "m\nSYSTEM x.gguf", check=False)
    assert not list(tmp_path.iterdir())


@pytest.mark.skipif(sys.platform == "win32", reason="needs bash, and an escape in a file's name")
def test_a_name_stays_text_in_the_card_and_the_system_prompt_stays_out(train, tmp_path):
    folder = train(system=ODD_TEXT).export(tmp_path / "a\x1b[2J&lt;", to="gguf", check=False)
    card = (folder / "README.md").read_bytes().decode()
    assert all(line.isprintable() for line in card.split("\n"))
    (block,) = (t for t in MarkdownIt().parse(card) if t.type == "code_block")
    assert block.content.splitlines()[0] == "llama-cli -m a-2J-lt-.gguf"
    assert "$HOME" not in card
    assert r"<h1>a\x1b[2J&amp;lt;</h1>" in MarkdownIt().render(card)


def test_another_architecture_is_refused_by_name(tmp_path):
    with pytest.raises(ExportError, match=r"(?s)not written for gpt2 models.*convert_hf_to_gguf"):
        tunesmith.export(tiny.save_model(tmp_path / "m", "gpt2"), tmp_path / "m.gguf")


def test_a_window_that_llama_cpp_ignores_limits_the_context(tmp_path, told):
    model = tiny.save_model(tmp_path / "m", "mistral", sliding_window=100)
    reader = gguf.GGUFReader(tunesmith.export(model, tmp_path / "m.gguf"))
    assert reader.fields["llama.context_length"].contents() == 100
    assert "sliding window" in told.text


def test_a_model_and_tokenizer_from_scratch_run_in_llama_cpp(tmp_path, told):
    servers.program("llama-server")
    (tmp_path / "text.txt").write_text(" ".join(tiny.CORPUS * 5))
    (tmp_path / "m.yaml").write_text(
        json.dumps({"architecture": {"model_type": "llama", **tiny.COMMON}})
    )
    options = {"vocab_size": 300, "max_length": 32, "max_steps": 2, "samples": 0}
    run = tunesmith.train(
        tmp_path / "m.yaml", tmp_path / "text.txt", output=tmp_path / "run", **options
    )
    run.export(tmp_path / "m.gguf")
    assert "In llama.cpp, the fp16 export predicts" in told.text
    assert "Trained from scratch" in (tmp_path / "m.md").read_text()


def test_the_card_describes_the_run_and_shows_none_of_its_data(tuned, tmp_path):
    from huggingface_hub import ModelCard

    run, rows = tuned
    card = ModelCard.load(run.export(tmp_path / "out") / "README.md")
    assert (card.data.license, card.data.library_name) == ("apache-2.0", "transformers")
    for fact in (
        "Based on base,",
        "All weights",
        "3 chats",
        f"{run.summary.eval_loss_after:.4f}",
        "the fp32 export predicts",
    ):
        assert fact in card.text
    assert not any(
        text in card.content for text in (*rows[0].values(), "Say", str(run.path.parent))
    )


def test_teach_takes_a_real_llama_server_as_its_writer(tuned, tmp_path):
    from tunesmith.config.objective import TeacherOptions
    from tunesmith.data.formats.content import Message
    from tunesmith.synthesis.endpoint import Endpoint
    from tunesmith.synthesis.writers import Order, written

    (run, rows), _ = tuned, servers.program("llama-server")
    system = Message("system", 'Say "{{ .Prompt }}""".')
    orders = [Order((system, Message("user", row["question"])), 20) for row in rows]
    with servers.llama_server(run.export(tmp_path / "m.gguf", check=False), "--jinja") as url:
        writer = Endpoint(TeacherOptions.parse({"teacher": url, "teacher_timeout": 60}))
        *replies, cut = written(writer, [*orders, Order(orders[0].prompt, 1)], "")
        assert [(reply, reply.stopped) for reply in replies] == [
            (row["answer"], True) for row in rows
        ]
        assert not cut.stopped
        (too_long,) = written(writer, [Order((Message("user", "7 " * 5000),), 5)], "")
        assert (too_long, "answered 400" in too_long.reason) == ("", True)
        assert "context" in too_long.reason


@pytest.mark.parametrize(("rows", "extra"), [(448, []), (340, ["[PAD]"])], ids=["spare", "short"])
def test_config_table_and_tokens_agree_whatever_the_base_s_tokenizer_holds(
    train, tmp_path, without_llama_cpp, rows, extra
):
    base = tiny.save_tokenizer(tiny.save_model(tmp_path / "base", vocab_size=rows), extra=extra)
    assert Tokenizer.from_file(str(base / "tokenizer.json")).get_vocab_size() == 340 + len(extra)
    run = train(model=base, max_steps=1)
    model = tiny.load_stock(folder := run.export(tmp_path / "hf"))
    assert model.config.vocab_size == len(model.get_input_embeddings().weight) == rows
    assert max(transformers.AutoTokenizer.from_pretrained(folder).get_vocab().values()) == 339

    reader = gguf.GGUFReader(run.export(tmp_path / "m.gguf"))
    (table,) = (tensor for tensor in reader.tensors if tensor.name == "token_embd.weight")
    tokens = reader.fields["tokenizer.ggml.tokens"].contents()
    assert reader.fields["llama.vocab_size"].contents() == len(tokens) == len(table.data) == rows


def test_the_file_and_the_modelfile_stop_on_the_end_of_a_turn_and_on_no_text(
    llama, tmp_path, without_llama_cpp
):
    fields = gguf.GGUFReader(tunesmith.export(llama, tmp_path / "m.gguf")).fields
    assert fields["tokenizer.chat_template"].contents() == tiny.CHATML
    assert fields["tokenizer.ggml.eos_token_id"].contents() == tiny.SPECIAL.index("<|im_end|>")
    lines = (tmp_path / "Modelfile").read_text().splitlines()
    stops = {line.split('"')[1] for line in lines if line.startswith("PARAMETER stop")}
    assert stops == {"<|im_end|>", "</s>"}


def test_a_way_of_splitting_that_llama_cpp_lacks_is_refused_and_never_guessed(tmp_path):
    tiny.random_model("llama").save_pretrained(tmp_path / "m")
    save_splitter(tmp_path / "m", [r"\p{N}{1,2}", "gpt-2"], whole_words=False)
    with pytest.raises(ExportError, match="splits text in a way that is not known"):
        tunesmith.export(tmp_path / "m", tmp_path / "m.gguf", check=False)
    assert [path.name for path in tmp_path.iterdir()] == ["m"]
