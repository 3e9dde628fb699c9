"""The Colab notebook's cells, in a Jupyter kernel on the CPU, from a wheel of this checkout."""

import json
import os
import re
import zipfile
from pathlib import Path

import nbformat
import torch
from hatchling.builders.wheel import WheelBuilder
from nbclient import NotebookClient
from peft import PeftModel

from tests import tiny

ROOT = Path(__file__).parents[1]


def test_the_notebook_installs_trains_and_exports(llama, tmp_path):
    (wheel,) = WheelBuilder(str(ROOT)).build(directory=tmp_path / "my files", versions=["standard"])
    notebook = nbformat.read(ROOT / "examples" / "colab.ipynb", as_version=4)
    nbformat.validate(notebook)
    form = next(cell for cell in notebook.cells if "@param" in cell.source)
    for name, value in {"SOURCE": wheel, "MODEL": llama}.items():
        form.source = re.sub(rf'{name} = ".*?"', f"{name} = {json.dumps(str(value))}", form.source)
    notebook.cells.append(nbformat.v4.new_code_cell("print(tunesmith.__file__)"))

    (site := tmp_path / "site").mkdir()
    aside = {"PIP_TARGET": str(site), "PIP_NO_DEPS": "1", "PIP_NO_INDEX": "1"}
    variables = {"PYTHONPATH": str(site), "IPYTHONDIR": str(tmp_path), "CUDA_VISIBLE_DEVICES": ""}
    drawn, printed = [], []

    class Watching(NotebookClient):
        def process_message(self, message, *place):
            drawn.append(message["content"].get("data", {}).get("text/html", ""))
            printed.append(message["content"].get("data", {}).get("text/plain", ""))
            return super().process_message(message, *place)

    Watching(notebook).execute(cwd=tmp_path, env=os.environ | aside | variables)

    outputs = [output for cell in notebook.cells for output in cell.get("outputs", ())]
    assert outputs[-1].text.startswith(str(site))
    assert "Trained tokens are" in str(outputs), "inspect shows the examples"
    inline = [output.data.get("text/html", "") for output in outputs if "data" in output]
    assert any("background-color" in html and "trained" in html for html in inline)
    assert any(html.startswith("<iframe") and "training report" in html for html in inline)
    assert "Verdict:" not in str(outputs), "the report, in the same cell, has taken its place"
    assert any("Verdict:" in text for text in printed)
    assert any(html.startswith("<div>Training <progress") for html in drawn)
    tuned = PeftModel.from_pretrained(tiny.load_stock(llama), tmp_path / "runs/first/adapter")
    exported = tiny.logits_of(tiny.load_stock(tmp_path / "my-model"))
    torch.testing.assert_close(exported, tiny.logits_of(tuned), atol=1e-4, rtol=1e-4)
    assert not exported.allclose(tiny.logits_of(tiny.load_stock(llama)), atol=1e-2)


def test_the_wheel_has_the_example_data_and_needs_no_extra_to_serve_or_write_gguf(tmp_path):
    (wheel,) = WheelBuilder(str(ROOT)).build(directory=tmp_path, versions=["standard"])
    with zipfile.ZipFile(wheel) as archive:
        ferry = archive.read("tunesmith/examples/ferry.jsonl")
        (metadata,) = (archive.read(name) for name in archive.namelist() if "METADATA" in name)
    assert ferry == (ROOT / "examples" / "ferry.jsonl").read_bytes()
    needed = re.findall(r"^Requires-Dist: ([\w-]+)[^;\n]*$", metadata.decode(), re.MULTILINE)
    assert {"fastapi", "uvicorn", "gguf"} <= {*needed}
