"""Each objective on real worker processes, against one process that trains alone."""

import inspect

import pytest

from tests import tiny
from tests.objectives import peers


def with_anchors(count):
    return [row | {"anchor": n % 4 == 0} for n, row in enumerate(tiny.questions(count))]


REWARD = {"generations": 3, "max_new_tokens": 4}
CASES = {
    "dpo": (peers.pairs, {"pack_tokens": 44, "shard": True, "method": "full", "preserve": 1}),
    "grpo": (peers.prompts, REWARD | {"preserve": 1}),
    "kto": (peers.labelled, {}),
    "distill": (tiny.questions, {"shard": True}),
    "grpo, sharded": (peers.prompts, REWARD | {"shard": True, "beta": 0.1}),
    "kto, sharded": (peers.labelled, {"shard": True}),
    "anchors, sharded": (with_anchors, {"shard": True}),
}


@pytest.mark.parametrize(
    "case", [pytest.param(c, marks=[pytest.mark.slow] * (n > 1)) for n, c in enumerate(CASES)]
)
def test_the_result_does_not_depend_on_the_workers(train, model, tmp_path, case):
    """An epoch ends on a step of one row, so that one worker has none."""
    rows, options = CASES[case]
    options = options | {"eval_fraction": 0.3, "learning_rate": 1e-3, "epsilon": 1e-3}
    if case == "distill":
        options["teacher"] = tiny.save_model(tmp_path / "teacher", "qwen2")
    if "grpo" in case:
        (tmp_path / "beside_it.py").write_text(inspect.getsource(peers.letters))
        (tmp_path / "rewards.py").write_text("from beside_it import letters")
        options["reward"] = f"{tmp_path / 'rewards.py'}:letters"
    data = tiny.write_rows(tmp_path / "rows.jsonl", rows(13))
    alone = train("alone", model, data, **options | {"shard": None})
    together = train("together", model, data, devices=2, **options)
    for ours, theirs in zip(*map(tiny.metrics_of, (alone.path, together.path)), strict=True):
        ours.pop("preference_accuracy", None)  # a margin of 0 may round either way
        assert ours == pytest.approx({key: theirs[key] for key in ours}, rel=1e-3, abs=1e-4)
