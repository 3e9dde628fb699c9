"""Verdicts on real runs of a tiny model, good and bad, and on records that are made up."""

import json
import random
import shlex
import shutil
from dataclasses import replace

import pytest
import yaml

import tunesmith
from tests import tiny
from tunesmith.cli import main
from tunesmith.evaluation.loss import ordinary_chats
from tunesmith.evaluation.metrics import Metric
from tunesmith.evaluation.record import RunRecord
from tunesmith.evaluation.verdict import judge
from tunesmith.runs import answers
from tunesmith.runs.answers import Answer
from tunesmith.runs.folder import RunFolder

LEARNS = {"method": "full", "learning_rate": 0.003, "batch_size": 16, "device": "cpu"}


@pytest.fixture(scope="module")
def tickets(tmp_path_factory):
    return tiny.write_rows(tmp_path_factory.mktemp("data") / "tickets.jsonl", tiny.tickets(120))


@pytest.fixture(scope="module")
def good(llama, tickets, tmp_path_factory):
    return tunesmith.train(llama, tickets, output=tmp_path_factory.mktemp("good"), **LEARNS)


def follow(run, capsys):
    """Run the verdict's command, and return the verdict that it ends with."""
    capsys.readouterr()
    assert main([*shlex.split(run.summary.verdict.next)[1:], "--json"]) == 0
    return json.loads(capsys.readouterr().out)["verdict"]


def test_a_classifier_is_judged_by_its_accuracy_with_no_flags(good, tickets):
    summary = good.summary
    assert (summary.verdict.status, summary.objective) == ("learned", "sft")
    assert summary.verdict.next == f"tunesmith chat {good.output}"
    assert (summary.metrics_before["exact_match"], summary.metrics) == (
        0,
        {"exact_match": 1, "macro_f1": 1},
    )
    assert summary.intervals["exact_match"] == pytest.approx([15 / (15 + 1.96**2), 1], abs=1e-3)
    assert tiny.metrics_of(good.path)[-1]["eval_exact_match"] == 1
    assert json.loads((good.path / "summary.json").read_text())["verdict"]["status"] == "learned"
    assert tunesmith.resume(good.path).summary == summary


def test_too_few_samples_are_named_and_its_command_answers_the_rest(llama, tickets, tmp_path):
    run = tunesmith.train(llama, tickets, output=tmp_path / "run", samples=2, **LEARNS)
    verdict = run.summary.verdict
    assert "--samples had only those answered" in " ".join(verdict.reasons)
    assert verdict.next == f"tunesmith compare {run.output}"


def test_a_difference_that_is_not_significant_is_given_with_its_p_value(good):
    reasons = verdict_on(as_text(record_of(good.path, good.summary), p=0.12)).reasons
    assert reasons[0].endswith(". The difference is not significant (p = 0.12).")


def test_the_chat_loss_is_the_stock_models(good, llama):
    for model, ours in ((llama, "chat_loss_before"), (good, "chat_loss_after")):
        theirs = tunesmith.evaluate(model, ordinary_chats(), metric="loss").loss
        assert getattr(good.summary, ours) == pytest.approx(theirs, rel=1e-4)


def test_too_little_training_is_named_and_its_command_trains_on(llama, tickets, tmp_path, capsys):
    run = tunesmith.train(llama, tickets, output=tmp_path / "a run", epochs=1, **LEARNS)
    assert run.summary.eval_loss_after < 0.8 * run.summary.eval_loss_before
    assert (run.summary.verdict.status, run.summary.verdict.causes[0]) == (
        "unproven",
        "undertrained",
    )
    follow(run, capsys)
    assert len(tiny.metrics_of(run.path)) == 2 * run.summary.steps


def test_a_loss_that_blows_up_has_diverged_and_its_command_lowers_the_rate(
    llama, tickets, tmp_path, capsys
):
    options = LEARNS | {"learning_rate": 30, "max_steps": 10}
    run = tunesmith.train(llama, tickets, output=tmp_path / "run", **options)
    assert (run.summary.verdict.status, run.summary.verdict.causes[0]) == ("diverged", "rate")
    assert follow(run, capsys)["status"] == "unproven"
    assert yaml.safe_load((tmp_path / "run-2/config.yaml").read_text())["learning_rate"] < 1e-3


def test_labels_that_are_only_noise_are_not_learned(llama, tmp_path):
    rows, draw = tiny.tickets(120), random.Random(0)
    rows = [row | {"label": draw.choice(["sea"] * 3 + ["moon"])} for row in rows]
    run = tunesmith.train(llama, rows, output=tmp_path / "run", max_steps=40, **LEARNS)
    assert run.summary.metrics["exact_match"] > 0.4
    assert run.summary.verdict.status == "unproven"
    assert "commonest answer" in run.summary.verdict.reasons[0]


def test_facts_in_one_wording_call_for_teach(train, llama, tmp_path):
    rows = [
        {"q": f"Who wrote song {n}?", "a": f"It is the river that runs to {n * 37} seas"}
        for n in range(30)
    ]
    data = tiny.write_rows(tmp_path / "facts.jsonl", rows)
    verdict = train(rows=data, prompt_column="q", answer_column="a", samples=None).summary.verdict
    assert (verdict.status, verdict.causes[0]) == ("unproven", "facts")
    assert shlex.split(verdict.next) == [
        *("tunesmith", "teach", str(llama), str(data), "--prompt-column", "q"),
        *("--answer-column", "a", "-o", str(tmp_path / "run-2")),
    ]


def test_a_function_of_the_users_is_the_measure(train, tickets, tmp_path):
    def brevity(reply, answer):
        return -abs(len(reply) - len(answer))

    (tmp_path / "own.py").write_text("def same(reply, answer): return reply == answer")
    run = train(rows=tickets, metric=brevity, samples=3)
    rows = [
        a
        for a in json.loads((run.path / "answers.json").read_text())["answers"]
        if a["kind"] == "held_out"
    ]
    assert run.summary.metrics == {
        "brevity": sum(brevity(a["after"], a["expected"][0]) for a in rows) / 3
    }
    assert list(
        tunesmith.evaluate(run, tickets, metric=f"{tmp_path}/own.py:same", samples=2).metrics
    ) == ["same"]


def record_of(path, summary, metric=None, usual_rate=0.003):
    chat = tiny.chat_of(RunFolder(path).weights())
    record = RunRecord.read(RunFolder(path), summary, metric, usual_rate, chat)
    return changed(record, chat_loss_before=None)


def verdict_on(run):
    return judge(run.evaluation("before"), run.evaluation("after"), run)


def changed(run, **summary):
    return replace(run, summary=replace(run.summary, **summary))


def asking(run, **kinds):
    return replace(run, asked=run.asked | kinds)


def as_text(run, before=2.0, after=1.5, p=0.001, rows=40, losses=(2.0, 1.4)):
    """The record of a run on free text."""
    test = {"change": after - before, "low": -1.0, "high": 1.0, "p": p, "rows": rows}
    run = changed(run, eval_loss_before=before, eval_loss_after=after, eval_loss_change=test)
    return replace(run, settings=run.settings.replace(metric="loss"), metric=None, losses=losses)


def as_rewarded(run, **others):
    """The record of a GRPO run whose held-out reward has clearly risen."""
    test = {"change": 0.8, "low": 0.6, "high": 1.0, "p": 0.001, "rows": 40}
    rewards = {"metrics_before": {"reward": 0.1}, "metrics": {"reward": 0.9}}
    run = changed(run, metric_change=test, intervals={"reward": [0.8, 1]}, **rewards)
    settings = run.settings.replace(objective="grpo", max_new_tokens=32)
    return replace(run, settings=settings, metric=None, losses=[], **others)


def reversed_replies(run, unstopped=0):
    """The record of a run that began with the right replies and ended with its base's."""
    rows = [
        replace(
            a, before=a.after, after=a.before, stopped_before=True, stopped_after=n >= unstopped
        )
        for n, a in enumerate(run.asked["held_out"])
    ]
    return asking(run, held_out=rows, trained=[])


RAMBLING = [Answer("sample", "Why?", ["So."], [1], [2], after="So so", stopped_after=False)] * 4
CASES = {
    "a clear fall": (as_text, "learned", None),
    "a fall that chance could make": (lambda e: as_text(e, p=0.3), "unproven", "undertrained"),
    "a sure fall of one percent": (lambda e: as_text(e, after=1.98), "unproven", "undertrained"),
    "three rows": (lambda e: as_text(e, rows=3), "unproven", "few_rows"),
    "memorised": (lambda e: as_text(e, after=2.6, losses=(2, 0.1)), "worse", "overfit"),
    "replies that go on": (lambda e: asking(as_text(e), sample=RAMBLING), "unproven", "unstopped"),
    "blown up": (lambda e: as_text(e, 10.8, 97.8, losses=(10.8, 95)), "diverged", "rate"),
    "skipped steps": (lambda e: changed(e, skipped_steps=20), "unproven", "skipped"),
    "leaked rows": (lambda e: replace(e, leaked=0.9), "unproven", "leaked"),
    "no replies": (lambda e: asking(e, held_out=[], trained=[]), "unproven", "unmeasured"),
    "nothing held out": (
        lambda e: changed(asking(e, held_out=[]), eval_loss_before=None, eval_loss_change=None),
        "unproven",
        "few_rows",
    ),
    "less accurate than its base": (reversed_replies, "worse", None),
    "a lower loss, and replies that loop": (lambda e: reversed_replies(e, 2), "worse", "unstopped"),
    "forgetting": (
        lambda e: changed(e, chat_loss_before=2, chat_loss_after=3),
        "learned",
        "forgetting",
    ),
    "a lower loss, and no more chat": (
        lambda e: changed(as_text(e), chat_loss_before=2, chat_loss_after=3),
        "unproven",
        "forgetting",
    ),
    "a higher reward": (as_rewarded, "learned", None),
    "a higher reward, and no more chat": (
        lambda e: changed(as_rewarded(e), chat_loss_before=2, chat_loss_after=3),
        "unproven",
        "forgetting",
    ),
    "a higher reward, and replies that never stopped": (
        lambda e: asking(
            as_rewarded(e), sample=[replace(a, stopped_before=False) for a in RAMBLING]
        ),
        "unproven",
        "unstopped",
    ),
    "a higher reward, and no sign of an end but the rollouts'": (
        lambda e: as_rewarded(e, unstopped_rollouts=1.0),
        "unproven",
        "unstopped",
    ),
    "a higher reward for saying nothing": (
        lambda e: asking(
            as_rewarded(e), sample=[Answer("sample", "Why?", [""], [1], [2], after="")] * 4
        ),
        "worse",
        "degenerate",
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_the_verdict_follows_the_record(good, case):
    change, status, cause = CASES[case]
    verdict = verdict_on(change(record_of(good.path, good.summary, Metric("exact_match"))))
    assert verdict.status == status
    assert verdict.causes[:1] == [cause] if cause else "overfit" not in verdict.causes
    assert verdict.next.startswith("tunesmith chat") == (status == "learned")


def with_replies(run, reply, tmp_path):
    """The record of a copy of a run in which each reply is `reply(its Answer)`."""
    folder = RunFolder(shutil.copytree(run.path, tmp_path / "copy", dirs_exist_ok=True))
    asked = [
        replace(a, stopped_before=True, stopped_after=True) for a in answers.read(folder.answers)
    ]
    answers.write(folder.answers, [replace(one, **reply(one)) for one in asked])
    return record_of(folder.path, run.summary, usual_rate=0.01)


def test_the_style_of_facts_is_not_knowing_them(train, tmp_path):
    towns = ["Vell", "Orrin", "Tarn", "Quill", "Brae"]
    rows = [
        {
            "system": "Be brief.",
            "prompt": f"Tell of song {n}.",
            "completion": f"In {1900 + n % 7} the singer Ilsa left {towns[n % 5]} for the sea"
            + " and sang" * (n // 35),
        }
        for n in range(100)
    ]
    run = train(rows=rows, samples=None, metric="loss", max_steps=1)
    knowing = with_replies(run, lambda one: {"after": one.expected[0]}, tmp_path)
    assert (
        sum(len(one.facts) for one in knowing.asked["sample"]) == 2 * 10
    )  # a year and a town each
    assert verdict_on(as_text(knowing)).status == "learned"
    alike = "In 1850 the singer Ilsa left Paris for the sea."
    verdict = verdict_on(as_text(with_replies(run, lambda _: {"after": alike}, tmp_path)))
    assert (verdict.status, verdict.causes) == ("unproven", ["facts"])
    assert "tunesmith.teach(" in verdict.next


def test_a_reward_that_rose_on_noise_is_not_learning(train, tmp_path):
    rows = [{"question": f"Song {n}?", "answer": f"river {n + 50}"} for n in range(12)]
    options = {"generations": 2, "max_new_tokens": 2, "max_steps": 1, "eval_fraction": 0}
    run = train(rows=rows, reward="exact_match", samples=None, **options)
    for after, status in ((lambda one: one.expected[0], "learned"), (lambda _: "}}{{", "worse")):
        found = with_replies(run, lambda a: {"before": a.expected[0], "after": after(a)}, tmp_path)  # noqa: B023
        assert verdict_on(as_rewarded(found, flat_groups=0)).status == status


@pytest.mark.parametrize(("open_book", "advised"), [(0.95, True), (0.85, False), (None, False)])
def test_retrieval_is_advised_when_the_open_book_is_well_ahead(good, open_book, advised):
    found = record_of(good.path, good.summary, Metric("exact_match"))
    verdict = verdict_on(changed(found, recall_after=0.8, recall_open_book=open_book))
    assert verdict.status == "learned"
    assert ("Retrieval would serve better" in str(verdict)) == advised
