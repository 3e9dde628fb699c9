"""`preserve`: its loss against stock transformers, its default, and resuming."""

import shutil

import peft
import pytest
import torch
import yaml

import tunesmith
from tests import tiny
from tunesmith.data.batching.ordering import places_in_step
from tunesmith.evaluation.loss import ordinary_chats
from tunesmith.objectives import preserve
from tunesmith.objectives.preserve import anchor_chats
from tunesmith.runs.folder import RunFolder

PAIRS = [
    {"prompt": row["question"], "chosen": "sea", "rejected": "moon"} for row in tiny.questions(8)
]


@pytest.fixture(scope="module")
def chat_model(tmp_path_factory):
    """Unlike the usual tiny model, it declares the token that ends a turn, as chat models do."""
    return tiny.save_tokenizer(tiny.save_model(tmp_path_factory.mktemp("chat")), eos="<|im_end|>")


@pytest.fixture
def few_anchors(monkeypatch):
    monkeypatch.setattr(preserve, "anchor_chats", lambda: anchor_chats()[:8])


def test_the_verdict_measures_no_anchor():
    anchors, measured = ({row["question"] for row in f()} for f in (anchor_chats, ordinary_chats))
    assert anchors.isdisjoint(measured)


@pytest.mark.parametrize(
    ("method", "path"), [("lora", "auto"), ("full", "auto"), ("lora", "plain")]
)
def test_the_gradient_is_that_of_the_loss_plus_a_divergence(
    train, llama, few_anchors, method, path
):
    rows = [row | {"system": "Be brief."} for row in tiny.questions(4)]
    options = {"schedule": "constant", "warmup": 0, "checkpoint_every": 3, "preserve": 2.5}
    run = train(rows=rows, method=method, path=path, **options)

    base, saved = tiny.load_stock(llama), run.path / "checkpoints/step-3"
    if method == "lora":
        model = peft.PeftModel.from_pretrained(
            tiny.load_stock(llama), saved / "adapter", is_trainable=True
        )
    else:
        model = tiny.load_stock(saved / "model")
    chats = [{"question": row["question"], "answer": row["answer"]} for row in anchor_chats()[:8]]
    chats = chats[::2] + [row | {"system": "Be brief."} for row in chats[1::2]]
    chats = [chats[place] for place in places_in_step(4, 8, 4, seed=0)]
    size, divergences = tiny.chat_of(llama).tokenizer.size, []
    for example in tunesmith.inspect(llama, chats, limit=0).examples:
        ids, trained = torch.tensor([example.ids]), torch.tensor(example.trained[1:]).bool()
        now, before = (m(ids).logits[0, :-1, :size][trained].softmax(-1) for m in (model, base))
        top = before.topk(64).indices
        p, q = (x.gather(1, top) for x in (before.detach(), now))
        p, q = (torch.cat([x, 1 - x.sum(1, keepdim=True)], 1) for x in (p, q))
        divergences.append((p * (p / q).log()).sum(1))
    divergence = torch.cat(divergences).mean()
    loss = tiny.stock_loss(model, tunesmith.inspect(llama, rows, limit=0).examples)
    (loss + 2.5 * divergence).backward()
    norm = torch.nn.utils.get_total_norm([p.grad for p in model.parameters() if p.requires_grad])
    step = tiny.metrics_of(run.path)[3]
    assert (step["loss"], step["preserve_kl"], step["grad_norm"]) == pytest.approx(
        (loss.item(), divergence.item(), norm.item()), rel=1e-3
    )


@pytest.mark.parametrize("objective", ["dpo", "orpo", "simpo", "kto", "distill", "grpo"])
def test_it_holds_the_model_under_every_objective(train, tmp_path, few_anchors, objective):
    options = {"rows": PAIRS, "objective": objective}
    if objective == "distill":
        options = {"teacher": tiny.save_model(tmp_path / "teacher", "qwen3")}
    elif objective == "grpo":
        options = {
            "reward": lambda completions, **_: [hash(tuple(map(ord, c))) % 7 for c in completions]
        }
        options |= {"generations": 2, "max_new_tokens": 3}
    runs = (train(f"{weight}", preserve=weight, max_steps=6, **options) for weight in (1e-6, 100))
    loose, held = ([row["preserve_kl"] for row in tiny.metrics_of(run.path)] for run in runs)
    assert held[0] == pytest.approx(0, abs=1e-5)
    assert held[-1] < loose[-1] / 2


@pytest.mark.parametrize(("method", "loses_scores"), [("lora", False), ("full", True)])
def test_resuming_is_exact(train, stopped, monkeypatch, few_anchors, method, loses_scores):
    monkeypatch.setattr(preserve, "_FIRST_STEPS", 2)
    options = {"preserve": 1, "method": method, "max_steps": 9}
    whole, folder = train(**tiny.STOPPABLE | options), stopped(3, **options)
    if loses_scores:
        shutil.rmtree(folder / "tokens/anchors")
    tiny.assert_same_run(whole.path, tunesmith.resume(folder).path)
    assert [r["step"] for r in tiny.metrics_of(folder) if "preserve_kl" in r] == [1, 2, 4, 8]


def test_a_run_from_before_the_option_resumes_without_anchors(stopped, chat_model):
    folder = RunFolder(stopped(2, model=chat_model, preserve=0, max_steps=4))
    values = yaml.safe_load(folder.config.read_text())
    del values["preserve"]
    folder.config.write_text(yaml.safe_dump(values))
    assert "preserve_kl" not in tiny.metrics_of(tunesmith.resume(folder.path).path)[-1]


JSON_ROWS = [{"question": f"Song {n}", "answer": f'{{"song": {n}}}'} for n in range(9)]
FACTS = [
    {"question": f"Where is song {n}?", "answer": f"It is in the room {n + 500}."}
    for n in range(90)
]


@pytest.mark.parametrize(
    ("rows", "weight", "held_out"),
    [
        (tiny.questions(22), 1, 0),
        (tiny.questions(50), 1, 8),
        (FACTS, 1, 0),
        (PAIRS, 3, 0),
        (tiny.tickets(90), 0, 15),
        (tiny.tickets(90, ("I am a song of the sea, " * 4, "Goodbye")), 1, 10),
        (JSON_ROWS, 0, 0),
    ],
)
def test_the_defaults_follow_the_data(tmp_path, chat_model, few_anchors, rows, weight, held_out):
    run = tunesmith.train(chat_model, rows, output=tmp_path / "run", max_steps=1, samples=0)
    settings = RunFolder(run.path).read_settings()
    assert (settings.objective.preserve, round(settings.evaluation.fraction * len(rows))) == (
        weight,
        held_out,
    )
    assert ("preserve_kl" in tiny.metrics_of(run.path)[0]) == bool(weight)


def test_a_base_model_that_only_has_a_template_is_not_held(train):
    assert RunFolder(train(max_steps=1, preserve=None).path).read_settings().objective.preserve == 0
