"""Each family, from training to every export, against transformers, PEFT and llama.cpp."""

import textwrap

import numpy as np
import peft
import pytest
import torch
import transformers

import tunesmith
from tests import families, servers, tiny
from tests.families import FAMILIES
from tunesmith.backends.devices import Compute
from tunesmith.backends.memory import CPU
from tunesmith.errors import ExportError
from tunesmith.models.forward.probe import prove
from tunesmith.models.forward.rehearsal import Recipe
from tunesmith.ops.pack import Pack

pytestmark = pytest.mark.filterwarnings("ignore:fan_in_fan_out")
IDS = np.random.default_rng(0).integers(4, 300, 90)


@pytest.fixture(scope="module", params=FAMILIES)
def name(request):
    tiny.require("transformers", "5.27", "lacks some of these families")
    return request.param


@pytest.fixture(scope="module")
def tuned(name, tmp_path_factory):
    """A LoRA run, its base's folder, and the model that it exports."""
    folder, rows = tmp_path_factory.mktemp(name), tiny.questions(4)
    base = families.save(name, folder / "base")
    options = {"max_steps": 2, "batch_size": 4, "learning_rate": 0.01, "warmup": 0, "rank": 4}
    options |= {"precision": "fp32", "device": "cpu", "samples": 0, "max_length": 128}
    run = tunesmith.train(base, rows, output=folder / "run", eval_data=rows, **options)
    return run, base, families.load(name, run.export(folder / "merged", dtype="fp32", check=False))


def loss_of(model, sequences):
    """The sum over trained tokens, from the model's own logits for one sequence at a time."""
    total = 0
    for sequence in sequences:
        ids, trained = torch.tensor(sequence.ids).long(), torch.tensor(sequence.trained[1:]).bool()
        logits = model(input_ids=ids[None], use_cache=False).logits[0, :-1]
        total += torch.nn.functional.cross_entropy(
            logits[trained], ids[1:][trained], reduction="sum"
        )
    return total


def test_a_pack_has_stock_gradients_and_keeps_its_sequences_apart(name):
    stock, model, compute = families.build(name), families.build(name), Compute(CPU, "fp32")
    choice = prove(model.config, compute, Recipe(lora=True), cached=True)
    assert choice.kind.name == ("plain" if FAMILIES[name].plain_because else "tuned")
    forward, sequences = choice(model, compute), tiny.sequences()
    packs = [[one] for one in sequences] if choice.kind.name == "plain" else [sequences]
    ours = sum(forward(Pack.of(pack)).cross_entropy() for pack in packs)
    theirs = loss_of(stock, sequences)
    torch.testing.assert_close(ours, theirs, rtol=1e-5, atol=0)
    (ours + theirs).backward()
    for (key, found), expected in zip(model.named_parameters(), stock.parameters(), strict=True):
        assert (found.grad is None) == (expected.grad is None), key
        if found.grad is not None:
            assert (found.grad - expected.grad).norm() <= 1e-3 * expected.grad.norm() + 1e-5, key

    if choice.kind.name == "tuned":
        assert (choice.objection, choice.fusion.has_kv_cache) == (None, True)
        neighbours = [tiny.sequence(ids, context=99) for ids in (IDS[:20], IDS[20:40])]
        first, second = (forward.scores(Pack.of([one, sequences[0]]))[0] for one in neighbours)
        torch.testing.assert_close(first, second, rtol=0, atol=2e-5)


def test_the_adapter_in_peft_and_the_merged_model_are_the_trained_model(name, tuned, recwarn):
    (run, base, merged), family = tuned, FAMILIES[name]
    assert run.summary.path == ("plain" if family.plain_because else "tuned")
    examples = tunesmith.inspect(base, tiny.questions(4), limit=0).examples
    count = sum(sum(example.trained) for example in examples)
    adapted = peft.PeftModel.from_pretrained(families.load(name, base), run.path / "adapter")
    assert not [w for w in recwarn if "missing" in str(w.message)]
    assert run.summary.eval_loss_after < run.summary.eval_loss_before - 0.01
    with torch.no_grad():
        for model in (merged, adapted):
            assert loss_of(model, examples).item() / count == pytest.approx(
                run.summary.eval_loss_after, rel=2e-5
            )

    before = families.load(name, base).state_dict()
    changed = {key for key, weight in merged.state_dict().items() if not weight.equal(before[key])}
    stacks = {key for key, weight in before.items() if "experts" in key and weight.ndim == 3}
    assert (stacks <= changed if stacks else None) == family.lora_on_experts
    assert not [key for key in changed if "vis" in key or "router" in key]


def test_llama_cpp_has_the_logits_of_transformers(name, tuned, tmp_path):
    servers.program("llama-server")
    run, _, merged = tuned
    if not FAMILIES[name].gguf:
        with pytest.raises(ExportError, match="convert_hf_to_gguf"):
            run.export(tmp_path / "m.gguf")
        return
    file = run.export(tmp_path / "m.gguf", dtype="f32", check=False)
    with servers.llama_server(
        file, "-c", "256", "-np", "1", "-ctk", "f32", "-ctv", "f32", "-fa", "off"
    ) as url:
        body = {
            "prompt": IDS.tolist(),
            "n_predict": 1,
            "n_probs": tiny.VOCABULARY,
            "logit_bias": [[70, 1e4]],
        }
        (found,) = (
            servers.session()
            .post(f"{url}/completion", json=body, timeout=60)
            .json()["completion_probabilities"]
        )
    theirs = {token["id"]: token["logprob"] for token in found["top_logprobs"]}
    with torch.no_grad():
        ours = merged(input_ids=torch.from_numpy(IDS)[None]).logits[0, -1].log_softmax(-1)
    torch.testing.assert_close(
        torch.tensor([theirs[n] for n in range(len(ours))]), ours, atol=5e-3, rtol=0
    )


@pytest.mark.parametrize("family", ["qwen3_5", "llama4"])
def test_full_training_keeps_the_tower_and_the_processor_and_resumes(
    train, stopped, tmp_path, family
):
    base = families.save(family, tmp_path / "base")
    (base / "preprocessor_config.json").write_text('{"size": 7}')
    options = {"model": base, "method": "full", "max_steps": 3, "precision": "fp32"}
    run = train(**tiny.STOPPABLE | options)
    tiny.assert_same_run(run.path, tunesmith.resume(stopped(2, **options)).path)
    before, after = (
        families.load(family, f).state_dict() for f in (base, run.export(tmp_path / "out"))
    )
    assert all(
        after[key].equal(weight) == ("vis" in key or "projector" in key)
        for key, weight in before.items()
    )
    assert "7" in (tmp_path / "out" / "preprocessor_config.json").read_text()


@pytest.mark.parametrize("family", ["qwen3_5", "llama4"])
def test_pefts_adapter_for_the_text_only_class_loads_on_the_shipped_one(tmp_path, family):
    base = families.save(family, tmp_path / "base")
    text_only = transformers.AutoModelForCausalLM.from_pretrained(base, dtype=torch.float32)
    config = peft.LoraConfig(r=4, target_modules=["q_proj", "up_proj"], init_lora_weights=False)
    theirs = peft.get_peft_model(text_only, config).eval()
    theirs.save_pretrained(tmp_path / "adapter")
    merged = families.load(
        family, tunesmith.export(tmp_path / "adapter", tmp_path / "out", dtype="fp32")
    )
    moved = tunesmith.export(tmp_path / "adapter", tmp_path / "moved", to="adapter")
    for model in (merged, peft.PeftModel.from_pretrained(families.load(family, base), moved)):
        torch.testing.assert_close(tiny.logits_of(model), tiny.logits_of(theirs), atol=1e-3, rtol=0)


def test_an_adapter_s_card_loads_the_shipped_class_and_new_tokens(train, tmp_path, monkeypatch):
    base = families.save("qwen3_5", tmp_path / "base")
    rows = [{"prompt": f"<ask>{n}", "completion": "yes"} for n in range(8)]
    tokens = ["<ask>", *(f"<{n}>" for n in range(tiny.VOCABULARY))]  # past the unused rows
    run = train(model=base, rows=rows, eval_data=rows, add_tokens=tokens, precision="fp32")
    card = (run.export(tmp_path / "out", to="adapter") / "README.md").read_text()
    monkeypatch.chdir(tmp_path)
    exec(textwrap.dedent(card.partition("## Running it")[2]), names := {})
    examples = tunesmith.inspect(tmp_path / "out", rows, limit=0).examples
    assert len(names["tokenizer"]) > tiny.VOCABULARY
    assert tiny.stock_loss(names["model"].float(), examples).item() == pytest.approx(
        run.summary.eval_loss_after, rel=1e-3
    )
