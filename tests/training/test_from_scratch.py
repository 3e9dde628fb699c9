import json
import shutil

import pytest
import tokenizers
import torch
import transformers
import yaml
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import tunesmith
from tests import tiny
from tunesmith.config.model import SIZES
from tunesmith.data.tokenize.loading import PROBE
from tunesmith.errors import ConfigError

SMALL = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2}
SMALL |= {"num_attention_heads": 4, "num_key_value_heads": 2}


@pytest.fixture
def book(tmp_path):
    (path := tmp_path / "book.txt").write_text(
        "".join(f"{n}. {tiny.CORPUS[n % 3]}" for n in range(200))
    )
    return path


@pytest.fixture
def pretrain(book, tmp_path):
    def run(name="run", model="llama-10m", data=book, **options):
        usual = {"architecture": SMALL, "vocab_size": 320, "max_length": 32, "precision": "fp32"}
        usual |= {"max_steps": 6, "batch_size": 4, "device": "cpu"}
        return tunesmith.train(model, data, output=tmp_path / name, **usual | options)

    return run


def test_fifty_steps_equal_a_plain_pytorch_loop_over_the_stock_model(pretrain, book):
    options = {"shuffle": False, "eval_fraction": 0}
    model = tiny.load_stock(
        pretrain("start", max_steps=1, learning_rate=1e-30, **options).path / "model"
    )
    run = pretrain(max_steps=50, learning_rate=3e-3, warmup=0, decay=20, **options)
    backend = tokenizers.Tokenizer.from_file(str(run.path / "model/tokenizer.json"))
    ids = torch.tensor(
        [*backend.encode(book.read_text()).ids, backend.token_to_id("<|endoftext|>")]
    )
    batches = ids.unfold(0, 32, 31).split(4)
    assert len(batches) > 50

    groups = [{"params": [p], "weight_decay": 0.1 * (p.ndim > 1)} for p in model.parameters()]
    optimizer = torch.optim.AdamW(groups, lr=3e-3, betas=(0.9, 0.95))
    schedule = transformers.get_wsd_schedule(optimizer, 0, 20, 50, decay_type="linear")
    for row, batch in zip(tiny.metrics_of(run.path), batches[:50], strict=True):
        loss = model(input_ids=batch, labels=batch).loss
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step(), schedule.step(), optimizer.zero_grad()
        size = torch.cat([p.flatten() for p in model.parameters()]).norm()
        found = (row["loss"], row["grad_norm"], row["param_norm"])
        assert found == pytest.approx((loss.item(), norm.item(), size.item()), rel=1e-4)
    trained = tiny.load_stock(run.path / "model").state_dict()
    torch.testing.assert_close(trained, model.state_dict(), atol=1e-4, rtol=0)


@pytest.mark.parametrize("family", ["llama", "gpt2", "gemma2", "mixtral"])
def test_a_model_gives_its_shape_and_tokenizer_but_no_weight(pretrain, tmp_path, family):
    base = tiny.save_model(tmp_path / "base", family)
    (base / "model.safetensors").unlink()
    options = {"from_scratch": True, "architecture": None, "vocab_size": None, "seed": 7}
    run = pretrain(model=base, max_steps=1, learning_rate=1e-30, **options)
    torch.manual_seed(7)
    stock = transformers.AutoModelForCausalLM.from_config(tiny.config_of(family)).state_dict()
    for name, tensor in tiny.load_stock(run.path / "model").state_dict().items():
        halved = "o_proj" in name or "down_proj" in name  # by the root of twice the depth
        torch.testing.assert_close(tensor, stock[name] / (2 if halved else 1), msg=name)
    saved = transformers.AutoTokenizer.from_pretrained(run.path / "model")
    assert saved.encode(PROBE) == tiny.chat_of(base).tokenizer.encode(PROBE)
    assert saved.chat_template is None  # it has seen no chat


def test_a_run_resumes_with_no_cache_and_its_config_repeats_it(pretrain, tmp_path, monkeypatch):
    whole = pretrain("whole", checkpoint_every=3)
    shutil.copytree(whole.path, cut := tmp_path / "cut")
    (cut / "summary.json").unlink()
    shutil.rmtree(cut / "checkpoints/step-6")
    monkeypatch.setenv("TUNESMITH_CACHE", str(tmp_path / "empty"))
    tiny.assert_same_run(whole.path, tunesmith.resume(cut).path)
    again = tunesmith.train(whole.path / "config.yaml", output=tmp_path / "again")
    tiny.assert_same_run(whole.path, again.path)


def test_a_yaml_file_is_a_model_and_prepared_data_brings_its_tokenizer(
    pretrain, book, tmp_path, monkeypatch
):
    values = {"model_type": "gpt2", "n_embd": 32, "n_layer": 1, "n_head": 2, "vocab_size": 300}
    (spec := tmp_path / "tiny.yaml").write_text(
        yaml.safe_dump({"architecture": values, "max_length": 32})
    )
    options = {"model": spec, "architecture": None, "vocab_size": None}
    direct, folder = (
        pretrain("direct", **options),
        tunesmith.prepare(spec, book, tmp_path / "tokens"),
    )
    book.unlink()
    monkeypatch.setenv("TUNESMITH_CACHE", str(tmp_path / "empty"))
    tiny.assert_same_run(direct.path, pretrain(data=folder, **options).path)
    tokenizer = transformers.AutoTokenizer.from_pretrained(direct.path / "model")
    assert (len(tokenizer), tokenizer.decode(tokenizer.encode(PROBE))) == (300, PROBE)


def test_short_documents_fill_each_step_and_a_budget_sets_the_steps(pretrain):
    rows = [{"text": f"{n} rivers run to the sea"} for n in range(400)]
    run = pretrain(data=rows, max_steps=None, max_tokens=1280, eval_fraction=0)
    steps = tiny.metrics_of(run.path)
    _, *others = sorted(step["tokens"] for step in steps)  # one block holds what is left over
    assert 4 * 30 <= min(others) <= max(others) <= 4 * 32
    assert run.summary.tokens == pytest.approx(1280, abs=128)


def test_a_model_s_folder_comes_before_a_size_of_its_name(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    tiny.save_model(tmp_path / "llama-10m")
    assert tunesmith.plan("llama-10m").parameters == tiny.random_model("llama").num_parameters()


def test_a_named_size_draws_its_weights_by_its_width(pretrain):
    run = pretrain(architecture={"num_hidden_layers": 2}, max_steps=1, learning_rate=1e-9)
    mlp = tiny.load_stock(run.path / "model").model.layers[0].mlp
    assert mlp.up_proj.weight.std().item() == pytest.approx((2 / (5 * 384)) ** 0.5, rel=0.01)
    assert mlp.down_proj.weight.std().item() == pytest.approx(0.0323 / 2, rel=0.01)


def test_each_named_size_has_about_that_many_parameters():
    for name in SIZES:
        size = int(name[6:-1]) * {"m": 10**6, "b": 10**9}[name[-1]]
        assert tunesmith.plan(name, hardware="h100-80gb").parameters == pytest.approx(
            size, rel=0.05
        )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"architecture": {"hiden_size": 8}}, "Did you mean 'hidden_size'"),
        ({"architecture": {"model_type": "lama"}}, "Did you mean 'llama'"),
        ({"architecture": SMALL | {"num_key_value_heads": 3}}, "not a multiple"),
        ({"architecture": {"hidden_size": "wide"}}, "architecture: .*hidden_size"),
        ({"method": "lora"}, "trains every weight"),
        ({"tokenizer": "gpt2"}, "Leave one out"),
        ({"final_learning_rate": 1}, "above the peak"),
    ],
)
def test_what_cannot_be_built_is_refused(pretrain, tmp_path, options, message):
    with pytest.raises(ConfigError, match=message):
        pretrain(**options)
    assert not (tmp_path / "run").exists()


def test_named_sets_have_their_own_losses_and_a_cap_holds_for_each(train, data, tmp_path):
    sets = {"pairs": tiny.questions(40)[22:], "prose": [{"text": f"the sea {n}"} for n in range(3)]}
    run = train(eval_data=sets)
    alone = {name: run.evaluate(rows) for name, rows in sets.items()}
    assert run.summary.eval_losses == pytest.approx({k: v.loss for k, v in alone.items()}, rel=1e-4)
    both = run.evaluate(list(sets.values()))
    assert run.summary.eval_loss_after == pytest.approx(both.loss, rel=1e-4)

    files = [f"{name}={tiny.write_rows(tmp_path / name, rows)}" for name, rows in sets.items()]
    capped = train("capped", eval_data=files, eval_batches=1)
    assert "with 7 held out" in (capped.path / "run.log").read_text()
    assert capped.summary.eval_losses["prose"] == pytest.approx(alone["prose"].loss, rel=1e-4)
    assert yaml.safe_load((capped.path / "config.yaml").read_text())["eval_data"] == files


def test_every_figure_reaches_tensorboard_and_any_checkpoint_can_be_used(pretrain, book, tmp_path):
    run = pretrain(eval_data={"book": book}, eval_every=3, checkpoint_every=3)
    rows = tiny.metrics_of(run.path, timed=True)
    board = EventAccumulator(str(run.path / "tensorboard")).Reload()
    for name in (
        "loss",
        "learning_rate",
        "grad_norm",
        "param_norm",
        "loss_scale",
        "tokens_per_second",
        "matmul_share",
    ):
        plotted = [event.value for event in board.Scalars(f"train/{name}")]
        assert plotted == pytest.approx([row[name] for row in rows])
    assert [event.step for event in board.Scalars("eval/loss/book")] == [0, 3, 6]

    early = tunesmith.export(run.path / "checkpoints/step-3", tmp_path / "early")
    assert tunesmith.evaluate(early, book).loss == pytest.approx(rows[2]["eval_loss"], rel=1e-4)
    assert json.loads((early / "config.json").read_text())["max_position_embeddings"] == 32
