"""DoRA, rsLoRA, LoRA on experts and trained token rows, each to and from PEFT."""

import peft
import pytest
import torch
import transformers

import tunesmith
from tests import families, tiny
from tests.exporters.test_export import peft_adapter
from tests.models.adapters.test_lora import assert_exports_as
from tunesmith.backends.devices import Compute
from tunesmith.backends.memory import CPU
from tunesmith.models.adapters.lora import tensors_of, with_tensors
from tunesmith.models.forward.packed import PackedForward
from tunesmith.models.layers import Dropout
from tunesmith.models.targets import find_target
from tunesmith.ops.pack import Pack

pytestmark = pytest.mark.filterwarnings(
    "ignore:fan_in_fan_out", "ignore:Model (with|has) `tie_word"
)
STACKS = ["experts.gate_up_proj", "experts.down_proj"]
CASES = {
    "dora": ("qwen2", {}, {"use_dora": True, "use_rslora": True}),
    "dora-conv1d": ("gpt2", {}, {"use_dora": True, "target_modules": ["c_attn"]}),
    "wide-experts": ("mixtral", {}, {"target_parameters": STACKS}),
    "square-experts": ("mixtral", {"intermediate_size": 32}, {"target_parameters": STACKS[1:]}),
    "transposed-experts": ("gpt_oss", {"intermediate_size": 16}, {"target_parameters": STACKS}),
    "tied-rows": ("llama", {}, {"trainable_token_indices": [7, 20, 9]}),
    "scaled-rows": ("gemma2", {}, {"trainable_token_indices": [7, 20, 9]}),
    "rows": ("mistral", {}, {"trainable_token_indices": {"embed_tokens": [7], "lm_head": [8, 9]}}),
    "tables": ("mistral", {}, {"modules_to_save": ["embed_tokens", "lm_head"]}),
    "tied-tables": (
        "llama",
        {},
        {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True},
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_pefts_adapter_has_pefts_gradients_here_and_merges(tmp_path, case):
    family, changes, options = CASES[case]
    base = tiny.save_model(tmp_path / "base", family, **changes, output_router_logits=False)
    theirs = peft_adapter(base, tmp_path / "adapter", **options)
    trained = [weight for weight in theirs.parameters() if weight.requires_grad]
    with torch.no_grad():
        for weight in trained:
            weight.add_(torch.randn_like(weight), alpha=0.02)
    theirs.save_pretrained(tmp_path / "adapter")
    assert_exports_as(tmp_path / "adapter", theirs)

    model, compute = tiny.load_stock(base).requires_grad_(False), Compute(CPU, "fp32")
    adapter = find_target(str(tmp_path / "adapter")).adapter.attach(model, compute, Dropout())
    pack = Pack.of(sequences := [tiny.sequence(range(5, 30)), tiny.sequence([5, 6, 7, 20, 8])])
    (PackedForward(model, compute)(pack).cross_entropy() / len(pack.labels)).backward()
    tiny.stock_loss(theirs, sequences).backward()
    for weight in trained:
        weight.data = weight.grad
    expected = peft.get_peft_model_state_dict(theirs)
    assert all(
        x.grad is not None for part in adapter.branches.values() for x in tensors_of(part).values()
    )
    for name, part in adapter.branches.items():
        for key, gradient in with_tensors(part, lambda x: x.grad).for_peft(name).items():
            torch.testing.assert_close(
                gradient, expected[f"base_model.model.{key}"], atol=2e-4, rtol=1e-3
            )


@pytest.mark.parametrize(
    "options",
    [{"dora": True, "dropout": 0.1}, {"rslora": True}, {"train_embeddings": True}],
    ids=str,
)
def test_a_run_starts_from_its_base_resumes_and_works_in_peft(train, stopped, llama, data, options):
    options |= {"max_steps": 4, "eval_data": data}
    run = train(**tiny.STOPPABLE | options)
    tiny.assert_same_run(run.path, tunesmith.resume(stopped(2, **options)).path)
    examples, stock = tunesmith.inspect(llama, data, limit=0).examples, tiny.load_stock(llama)
    assert tiny.stock_loss(stock, examples).item() == pytest.approx(
        run.summary.eval_loss_before, rel=1e-5
    )
    adapted = peft.PeftModel.from_pretrained(stock, run.path / "adapter")
    assert tiny.stock_loss(adapted, examples).item() == pytest.approx(
        run.summary.eval_loss_after, rel=1e-5
    )


@pytest.mark.parametrize("method", ["lora", "full"])
@pytest.mark.parametrize("is_tied", [True, False])
@pytest.mark.parametrize("is_padded", [True, False])
def test_new_tokens_are_set_and_trained_and_old_rows_stay(
    train, stopped, tmp_path, method, is_tied, is_padded
):
    size = len(transformers.AutoTokenizer.from_pretrained(tiny.save_tokenizer(tmp_path / "base")))
    base = tiny.save_model(
        tmp_path / "base", tie_word_embeddings=is_tied, vocab_size=size + 9 * is_padded
    )
    rows = tiny.write_rows(
        tmp_path / "rows.jsonl", [{"question": f"<ask> {n}", "answer": "<sea>"} for n in range(8)]
    )
    options = {
        "model": base,
        "rows": rows,
        "eval_data": rows,
        "add_tokens": ["<ask>", "<sea>"],
        "method": method,
        "max_steps": 3,
    }
    run = train(**tiny.STOPPABLE | options)
    tiny.assert_same_run(run.path, tunesmith.resume(stopped(2, **options)).path)

    folder = run.export(tmp_path / "out")
    assert transformers.AutoTokenizer.from_pretrained(folder).encode("<ask><sea>")[-2:] == [
        size,
        size + 1,
    ]
    models = [merged := tiny.load_stock(folder)]
    assert merged.config.vocab_size == size + (9 if is_padded else 2)
    for table in ("model.embed_tokens.weight", "lm_head.weight"):
        old, new = (model.get_parameter(table) for model in (tiny.load_stock(base), merged))
        assert new[:size].equal(old[:size]) == (method == "lora")
        assert all(0.001 < (row - old.mean(0)).abs().max() < 0.05 for row in new[size : size + 2])
    if method == "lora":
        (grown := tiny.load_stock(base)).resize_token_embeddings(merged.config.vocab_size)
        models.append(peft.PeftModel.from_pretrained(grown, run.path / "adapter"))
    examples = tunesmith.inspect(folder, rows, limit=0).examples
    assert size + 1 in examples[0].ids
    for model in models:
        assert tiny.stock_loss(model, examples).item() == pytest.approx(
            run.summary.eval_loss_after, rel=1e-5
        )


def test_experts_can_be_named_or_left_out(train, tmp_path):
    base = families.save("qwen3_moe", tmp_path / "base")
    for targets, experts in {"q_proj": 0, "experts": 16, "q_proj,experts.down_proj": 8}.items():
        keys = tiny.weights_of(
            train(model=base, target_modules=targets, max_steps=1, overwrite=True).path
        )
        assert sum("experts" in key for key in keys) == experts
