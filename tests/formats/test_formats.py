"""What each release stored must open whole, and mean what it meant."""

import json
import shutil
from pathlib import Path
from unittest.mock import Mock

import pytest

import tunesmith
from tests.formats.write import ROOT, SHORT, TRACKED, USUAL, last_step, move
from tunesmith.errors import ExportError
from tunesmith.reports.trackers import CLIENTS

VERSIONS = sorted(path for path in Path(__file__).parent.iterdir() if path.name.isdigit())


def opened(release, tmp_path):
    root = shutil.copytree(release, tmp_path / "stored")
    move(root, ROOT, root.as_posix())
    return root, json.loads((root / "expected.json").read_text())


@pytest.fixture(params=VERSIONS, ids=lambda path: path.name)
def stored(request, tmp_path):
    return opened(request.param, tmp_path)


def test_prepared_data_has_its_tokens_and_masks(stored):
    root, expected = stored
    found = tunesmith.inspect(root / "scratch/model", root / "prepared", limit=0).examples
    assert [[list(one.ids), list(map(int, one.trained))] for one in found] == expected["examples"]


def test_a_finished_run_opens_scores_and_exports(stored, tmp_path):
    root, expected = stored
    assert tunesmith.resume(root / "scratch").summary.steps == 2
    exported = tunesmith.export(root / "scratch", tmp_path / "exported")
    loss = tunesmith.evaluate(exported, root / "prepared", precision="fp32").loss
    assert loss == pytest.approx(expected["scratch_loss"], rel=1e-4)


def test_a_stopped_run_goes_on_from_its_checkpoint_to_the_same_loss(stored, told):
    root, expected = stored
    loss = tunesmith.resume(root / "stopped").summary.eval_loss_after
    assert "Resuming after step 3" in told.text
    assert loss == pytest.approx(expected["eval_loss_after"], rel=1e-5)


@pytest.mark.parametrize("name", ["config.yaml", "stopped/config.yaml"])
def test_a_config_repeats_its_run(stored, tmp_path, name):
    root, expected = stored
    run = tunesmith.train(config=root / name, output=tmp_path / "again", **USUAL)
    assert "preserve: 0" in (run.path / "config.yaml").read_text()
    assert run.summary.eval_loss_after == pytest.approx(expected["eval_loss_after"], rel=1e-5)


@pytest.fixture(params=VERSIONS[1:], ids=lambda path: path.name)
def later(request, tmp_path):
    """The formats that the first release's fixtures do not hold."""
    return opened(request.param, tmp_path)


def test_a_verdict_is_read_and_is_reached_again_from_the_stored_replies(later):
    root, expected = later
    for summary in (
        tunesmith.load(root / "judged").summary,
        tunesmith.resume(root / "judged").summary,
    ):
        assert summary.verdict.status == expected["verdict"]
        assert summary.metrics == pytest.approx(expected["metrics"])


@pytest.mark.parametrize(
    ("name", "scores"), [("dpo", "reference.safetensors"), ("distill", "tokens/teacher/*")]
)
def test_stored_scores_are_used_as_they_are(later, name, scores):
    root, expected = later
    (file,) = (root / name).glob(scores)
    before = file.stat().st_ino, file.read_bytes()
    run = tunesmith.resume(root / name)
    assert last_step(run) == pytest.approx(expected["last_steps"][name], rel=1e-3)
    assert (file.stat().st_ino, file.read_bytes()) == before


def test_grpo_goes_on_and_keeps_its_stored_rollouts(later):
    root, expected = later
    before = json.loads((root / "grpo/rollouts.json").read_text())["groups"]
    run = tunesmith.resume(root / "grpo")
    assert last_step(run) == pytest.approx(expected["last_steps"]["grpo"], rel=1e-3, abs=1e-6)
    after = json.loads((root / "grpo/rollouts.json").read_text())["groups"]
    assert before
    assert after[: len(before)] == before


def test_a_tracker_continues_its_record(later, monkeypatch):
    pytest.importorskip("wandb")
    root, _ = later
    monkeypatch.setitem(CLIENTS, "wandb", opener := Mock(return_value=Mock(record=TRACKED)))
    tunesmith.resume(root / "tracked", trust_config=True)
    assert TRACKED in str(opener.call_args)
    assert [call.args[0] for call in opener.return_value.log.call_args_list] == [3, 4]


def test_lessons_are_taught_as_they_were(later, tmp_path):
    root, expected = later
    model, lessons = root / "scratch/model", root / "taught/lessons"
    run = tunesmith.teach(model, lessons, output=tmp_path / "again", **USUAL | SHORT)
    assert last_step(run) == pytest.approx(expected["taught_step"], rel=1e-3)


@pytest.mark.parametrize("name", ["exported", "exported.gguf"])
def test_an_export_is_known_as_ours_and_can_be_replaced(later, name):
    root, _ = later
    with pytest.raises(ExportError, match="--overwrite"):
        tunesmith.export(root / "judged", root / name, check=False)
    assert tunesmith.export(root / "judged", root / name, check=False, overwrite=True).exists()
