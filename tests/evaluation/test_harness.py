import json
import os

import pytest
import torch
import transformers
import yaml
from lm_eval import evaluator
from lm_eval.api.instance import Instance
from lm_eval.models.huggingface import HFLM
from lm_eval.tasks import TaskManager

import tunesmith
from tests import tiny
from tunesmith.config import DeviceOptions
from tunesmith.data.sources.objects import uncounted
from tunesmith.errors import ConfigError, DataError
from tunesmith.evaluation.harness.tasks import HarnessModel
from tunesmith.evaluation.measure import EvaluatedModel
from tunesmith.inference.engine import LoadedModel
from tunesmith.models.targets import find_target
from tunesmith.setup.preprocessing import chat_format

CHOICE = {"doc_to_choice": "{{[answer, 'the sea', '12']}}", "doc_to_target": 0}
KINDS = {
    "choose": {"output_type": "multiple_choice", **CHOICE, "metric_list": [{"metric": "acc"}]},
    "write": {
        "output_type": "generate_until",
        "generation_kwargs": {"until": ["e"], "max_gen_toks": 6},
        "metric_list": [{"metric": "chrf"}],
    },
    "read": {"output_type": "loglikelihood_rolling", "metric_list": [{"metric": "bits_per_byte"}]},
}
RUNS_CODE = """
import os, pathlib
pathlib.Path(__file__).with_name("imported").write_text(os.environ.get("HF_ALLOW_CODE_EVAL", ""))

def passes(doc, results):
    scope = {}
    exec(f"reply = {results[0]!r}", scope)
    return {"passed": float("reply" in scope)}
"""


@pytest.fixture
def folder(tmp_path, data, monkeypatch):
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "datasets")
    (folder := tmp_path / "tasks").mkdir()
    common = {"dataset_path": "json", "dataset_kwargs": {"data_files": {"test": str(data)}}}
    common |= {"test_split": "test", "doc_to_text": "{{question}}", "doc_to_target": "{{answer}}"}
    for name, kind in KINDS.items():
        (folder / f"{name}.yaml").write_text(yaml.safe_dump(common | kind | {"task": name}))
    return folder


def stock(model, **options):
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    return HFLM(tiny.load_stock(model), tokenizer=tokenizer, batch_size=1, **options)


def requests(*arguments):
    return [Instance("loglikelihood", {}, one, 0) for one in arguments]


@pytest.mark.parametrize(
    ("family", "changes", "start"),
    [("llama", {}, True), ("gemma2", {}, False), ("gpt2", {}, False), ("lfm2", tiny.HYBRID, False)],
)
def test_each_kind_of_request_gets_the_answer_of_lm_eval_s_own_back_end(
    tmp_path, family, changes, start
):
    model = tiny.save_model(tmp_path, family, max_position_embeddings=24, **changes)
    tiny.save_tokenizer(model, start=start)
    target, theirs = find_target(str(model)), stock(model)
    engine = LoadedModel(target, DeviceOptions.parse({"device": "cpu"}))
    ours = HarnessModel(EvaluatedModel(engine, chat_format(target), 24))

    long, context = "".join(tiny.CORPUS[:3]), "Who wrote this"
    with torch.no_grad():
        likeliest = theirs.model(torch.tensor([theirs.tok_encode(context)])).logits[0, -1].argmax()
    pairs = [
        (context, " song"),
        (context, " sea?"),
        (context, " song"),
        (context + " ", "song, and"),
    ]
    pairs += [
        ("", "the river"),
        (long, " the end"),
        (context, theirs.tok_decode([likeliest]) or "?"),
    ]
    found, expected = (lm.loglikelihood(requests(*pairs)) for lm in (ours, theirs))
    assert [score for score, _ in found] == pytest.approx(
        [score for score, _ in expected], rel=1e-4
    )
    assert [greedy for _, greedy in found] == [greedy for _, greedy in expected]

    asked = requests(
        (context, {"until": ["n"], "max_gen_toks": 8}), (long, {"until": [], "max_gen_toks": 5})
    )
    assert ours.generate_until(asked[:1]) == theirs.generate_until(asked[:1])
    if not start:  # lm-eval puts a second start token in front of a document
        documents = requests((long,), ("the sea",))
        expected = theirs.loglikelihood_rolling(documents)
        assert ours.loglikelihood_rolling(documents) == pytest.approx(expected, rel=1e-4)


def stock_scores(model, folder, **options):
    manager = TaskManager(include_path=folder, include_defaults=False)
    with uncounted():
        found = evaluator.simple_evaluate(
            stock(model), tasks=list(KINDS), task_manager=manager, bootstrap_iters=0, **options
        )
    return found["results"]


def test_a_run_and_its_base_get_the_scores_that_lm_eval_gives(
    train, llama, folder, tmp_path, monkeypatch
):
    monkeypatch.setattr(evaluator, "add_env_info", lambda results: None)  # it takes seconds
    run = train(max_steps=30, train_on_prompt=True)
    found = run.evaluate(tasks=list(KINDS), task_folder=str(folder), few_shot=2, task_limit=9)
    assert (found.loss, found.base) == (None, str(llama))
    assert found.tasks["read"] != found.base_tasks["read"]
    assert "acc_stderr" in found.tasks["choose"]
    for scores, model in ((found.tasks, run.export(tmp_path / "m")), (found.base_tasks, llama)):
        expected = stock_scores(model, folder, num_fewshot=2, limit=9)
        for task, metric in (("choose", "acc"), ("write", "chrf"), ("read", "bits_per_byte")):
            assert scores[task][metric] == pytest.approx(expected[task][f"{metric},none"], rel=1e-3)


@pytest.mark.parametrize("method", ["lora", "full"])
def test_tasks_in_training_are_logged_and_change_nothing(train, folder, method):
    tasks = {"tasks": list(KINDS), "task_folder": str(folder), "task_limit": 3}
    plain, scored = train("plain", method=method), train(method=method, eval_every=2, **tasks)
    torch.testing.assert_close(
        tiny.weights_of(plain.path), tiny.weights_of(scored.path), rtol=0, atol=0
    )
    rows = tiny.metrics_of(scored.path)
    assert [row["step"] for row in rows if "tasks/choose/acc" in row] == [2, 4]
    after = scored.evaluate(**tasks)
    assert after.base_tasks
    for name, metrics in after.tasks.items():
        assert scored.summary.tasks[name].keys() == metrics.keys()
    assert scored.summary.tasks["read"] == pytest.approx(after.tasks["read"], rel=1e-4)


def test_a_task_that_runs_code_is_not_even_imported_without_the_flag(llama, folder):
    (folder / "judge.py").write_text(RUNS_CODE)
    (folder / "code.yaml").write_text(
        "include: write.yaml\ntask: code\nunsafe_code: true\n"
        "process_results: !function judge.passes\n"
        "metric_list: [{metric: passed, aggregation: mean, higher_is_better: true}]\n"
    )
    (folder / "all.yaml").write_text("group: everything\ntask: [choose, code]\n")
    options = {"task_folder": str(folder), "task_limit": 2}
    for name in ("code", "everything", "humaneval", "mbpp"):
        with pytest.raises(ConfigError, match="--run-code"):
            tunesmith.evaluate(llama, tasks=[name], **options)
    assert not (folder / "imported").exists()
    found = tunesmith.evaluate(llama, tasks=["code"], run_code=True, **options)
    assert (found.tasks["code"]["passed"], (folder / "imported").read_text()) == (1.0, "1")
    assert "HF_ALLOW_CODE_EVAL" not in os.environ


def test_a_stock_task_takes_its_rows_from_a_file_and_never_shows_an_item_its_answer(
    llama, folder, tmp_path, monkeypatch
):
    rows = [
        {"sentence": f"{n}: _ ran.", "option1": "A", "option2": "B", "answer": "1"}
        for n in range(3)
    ]
    path, prompts, score = (
        tiny.write_rows(tmp_path / "dev.jsonl", rows),
        [],
        HarnessModel.loglikelihood,
    )
    monkeypatch.setattr(
        HarnessModel, "loglikelihood", lambda lm, asked: prompts.extend(asked) or score(lm, asked)
    )
    found = tunesmith.evaluate(llama, tasks=[f"winogrande={path}"], few_shot=2)
    assert (found.base, set(found.tasks["winogrande"])) == (None, {"acc", "acc_stderr"})
    assert [sorted(filter(str.isdigit, one.args[0])) for one in prompts] == [["0", "1", "2"]] * 6

    with pytest.raises(DataError, match="more than --few-shot"):
        tunesmith.evaluate(llama, tasks=[f"winogrande={path}"], few_shot=9)
    path.write_text(json.dumps({"text": "x"}))
    with pytest.raises(DataError, match="cannot be loaded as winogrande"):
        tunesmith.evaluate(llama, tasks=[f"winogrande={path}"])
    with pytest.raises(ConfigError, match="Did you mean 'winogrande'"):
        tunesmith.evaluate(llama, tasks=["winogrand"])
