"""Distillation, against the plain formula on stock models."""

import json
import shutil

import pytest
import torch

import tunesmith
from tests import tiny
from tests.objectives.peers import OURS
from tunesmith import storage
from tunesmith.errors import ModelError, TeacherError

ROWS = tiny.questions(6)
ONE_STEP = OURS | {"max_steps": 1, "batch_size": 6}


@pytest.fixture(scope="module")
def teacher(tmp_path_factory):
    """Of another family, with more spare rows, and sure enough of itself to differ."""
    folder = tmp_path_factory.mktemp("teacher")
    model = tiny.random_model("qwen2", vocab_size=448)
    model.lm_head.weight.data *= 3
    model.save_pretrained(folder)
    return tiny.save_tokenizer(folder)


def plain_kl(student, teacher, rows, seen, temperature, k=None):
    """The mean KL divergence times T squared, and its gradient."""
    size, models = tiny.chat_of(student).tokenizer.size, map(tiny.load_stock, (student, teacher))
    logprobs = []
    for model, data in zip(models := list(models), (rows, seen), strict=True):
        logits = [
            model(torch.tensor([one.ids])).logits[0, :-1][torch.tensor(one.trained[1:]).bool()]
            for one in tunesmith.inspect(student, data, limit=0).examples
        ]
        logprobs.append((torch.cat(logits)[:, :size] / temperature).log_softmax(-1))
    p, q = logprobs[0].exp(), logprobs[1].detach().exp()
    if k:
        top = q.topk(k).indices
        p, q = (torch.cat([x.gather(1, top), 1 - x.gather(1, top).sum(1, True)], 1) for x in (p, q))
    (loss := temperature**2 * (q * (q / p).log()).sum(1).mean()).backward()
    return loss.item(), torch.cat(
        [w.grad.flatten() for _, w in sorted(models[0].named_parameters())]
    )


@pytest.mark.parametrize(
    ("family", "temperature", "k", "packing"),
    [
        ("llama", 1, None, {}),
        ("llama", 2, None, {"pack_tokens": 40}),
        ("llama", 2, 5, {"path": "plain"}),
        ("gemma2", 2, 5, {}),  # whose logits are capped
    ],
    ids=str,
)
def test_the_loss_and_gradient_equal_the_plain_formula(
    train, tmp_path, teacher, gradients, family, temperature, k, packing
):
    student = tiny.save_model(tmp_path / family, family)
    options = {"teacher": teacher, "temperature": temperature, "top_logits": k or 10_000}
    run = train("run", student, ROWS, eval_data=ROWS, **ONE_STEP | packing | options)
    loss, gradient = plain_kl(student, teacher, ROWS, ROWS, temperature, k)
    found = (tiny.metrics_of(run.path)[0]["loss"], run.summary.eval_loss_before)
    assert found == pytest.approx((loss, loss), rel=1e-3)
    assert (gradients[0] - gradient).norm() < 1e-3 * gradient.norm()


def test_the_loss_is_0_only_for_a_teacher_that_sees_and_is_the_same(train, llama):
    contexts = ["The song of the sea. " * n for n in range(6)]
    rows = [row | {"teacher_context": text} for row, text in zip(ROWS, contexts, strict=True)]
    seen = [
        row | {"question": f"{text.strip()}\n\n{row['question']}".strip()}
        for row, text in zip(ROWS, contexts, strict=True)
    ]
    options = ONE_STEP | {"teacher": llama, "top_logits": 10_000}
    same = train("same", llama, ROWS, **options)
    assert tiny.metrics_of(same.path)[0]["loss"] == pytest.approx(0, abs=1e-6)
    # The teacher's longer prompts are past this limit, which the student's rows just fit.
    longest = tunesmith.inspect(llama, ROWS).longest
    run = train("informed", llama, rows, max_length=longest, **options)
    loss, _ = plain_kl(llama, llama, ROWS, seen, 1)
    assert tiny.metrics_of(run.path)[0]["loss"] == pytest.approx(loss, rel=1e-3)
    assert loss > 1e-4


def test_a_student_learns_to_stop_in_a_format_that_its_teacher_does_not_know(train, teacher):
    options = {"method": "full", "max_steps": 20, "eval_fraction": 0, "chat_template": "plain"}
    run = train(rows=ROWS, teacher=teacher, top_logits=3, **options)
    stock = tiny.load_stock(run.export(run.path.with_name("merged")))
    for one in tunesmith.inspect(run, ROWS, limit=0).examples:
        assert stock(torch.tensor([one.ids[:-1]])).logits[0, -1].argmax() == one.ids[-1]


def test_a_run_needs_neither_its_teacher_nor_the_cache_to_resume(train, stopped, teacher, tmp_path):
    options = {"teacher": shutil.copytree(teacher, tmp_path / "teacher"), "eval_fraction": 0.4}
    whole, folder = train("whole", **tiny.STOPPABLE | options), stopped(2, **options)
    for gone in (options["teacher"], *(storage.cache_folder() / "tokens").glob("teacher-*")):
        shutil.rmtree(gone)
    summary = tunesmith.resume(folder).summary
    tiny.assert_same_run(whole.path, folder)
    assert (summary.objective, summary.verdict.status) == ("distill", "learned")
    assert "KL divergence from the teacher" in summary.verdict.reasons[0]


def test_a_lengthened_run_has_the_teacher_score_the_rows_that_are_new(train, teacher):
    options = {"teacher": teacher, "schedule": "constant", "warmup": 0, "eval_fraction": 0}
    run = train("short", max_steps=2, pack_tokens=200, temperature=3, **options)
    tunesmith.resume(run.path, max_steps=5)
    long = train("long", max_steps=5, pack_tokens=200, temperature=3, **options)
    tiny.assert_close_runs(long.path, run.path)


def test_another_vocabulary_is_refused_and_the_remedy_has_the_teacher_write(train, tmp_path):
    other = tiny.save_tokenizer(tiny.save_model(tmp_path / "other"), kind="pieces")
    rows = [row | {"answer": "sea"} for row in tiny.questions(8)]
    writer = train("writer", other, rows, method="full", max_steps=20, eval_fraction=0).path
    with pytest.raises(ModelError, match=r"another vocabulary.*\n.*--teacher-writes"):
        train("run", rows=ROWS, teacher=writer)
    asked = [{"question": row["question"]} for row in ROWS]
    for name, data, options in (("asked", ROWS, {"teacher_writes": True}), ("prompts", asked, {})):
        run = train(name, rows=data, teacher=writer, **options)
        lines = (run.path / "lessons/answers-1.jsonl").read_text().splitlines()
        assert [json.loads(line)["messages"][-1]["content"] for line in lines] == ["sea"] * 6
        assert run.summary.objective == "distill"
        tiny.assert_same_run(run.path, train(f"{name}-sft", rows=rows[:6]).path)


def test_a_teacher_whose_answers_never_stop_is_refused(train, teacher):
    with pytest.raises(TeacherError, match="6 of 6 answers are empty, or do not stop in 2 tokens"):
        train("run", rows=ROWS, teacher=teacher, teacher_writes=True, max_new_tokens=2)
