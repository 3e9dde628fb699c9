"""What each released format version stored must open whole, and mean what it meant."""

import json
import shutil
from pathlib import Path

import pytest

import tunesmith
from tests.formats.write import ROOT, USUAL, move

VERSIONS = sorted(path for path in Path(__file__).parent.iterdir() if path.name.isdigit())


@pytest.fixture(params=VERSIONS, ids=lambda path: path.name)
def stored(request, tmp_path):
    root = shutil.copytree(request.param, tmp_path / "stored")
    move(root, ROOT, root.as_posix())
    return root, json.loads((root / "expected.json").read_text())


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
