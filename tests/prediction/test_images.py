"""`predict` on rows that name images."""

import json

import pytest

import tunesmith
from tests.vision import vlms
from tests.vision.conftest import smolvlm  # noqa: F401
from tunesmith.errors import Interrupted
from tunesmith.prediction.job import PredictJob


def test_a_resumed_job_answers_a_replaced_image_again(smolvlm, tmp_path, monkeypatch):  # noqa: F811
    model = tunesmith.load(smolvlm, precision="fp32", device="cpu")
    (data := tmp_path / "rows.csv").write_text("image,question\n0.png,What?\n1.png,What?\n")
    for number in range(2):
        vlms.picture(number).save(tmp_path / f"{number}.png")

    def predict(name):
        done = model.predict(data, tmp_path / name, labels=["sea", "song"])
        rows = json.loads((tmp_path / name).read_text())
        return done.resumed, [row["prediction_probability"] for row in rows]

    def stop(*_):
        raise Interrupted("Stopped.")

    _, (first, second) = predict("whole.json")
    assert first != pytest.approx(second)
    with monkeypatch.context() as patch:
        patch.setattr(PredictJob, "_write", stop)
        with pytest.raises(Interrupted):
            predict("out.json")
    vlms.picture(1).save(tmp_path / "0.png")
    assert predict("out.json") == (1, pytest.approx([second, second]))
