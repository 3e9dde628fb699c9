"""Writes the fixtures of a release: `python -m tests.formats.write tests/formats/N`.

Those of an earlier release are never written again.
"""

import hashlib
import json
import shutil
import signal
import sys
import threading
import zlib
from contextlib import suppress
from http.server import ThreadingHTTPServer
from pathlib import Path
from unittest import mock

import tunesmith
from tests.synthesis.conftest import Handler
from tunesmith.reports.trackers import CLIENTS

ROOT = "<root>"
SIZES = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
SIZES |= {"num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 8}
USUAL = {"device": "cpu", "precision": "fp32", "matmul": "torch", "batch_size": 4, "samples": 1}
CONFIG = """\
format: 1
model: <root>/scratch/model
data: [<root>/prepared]
rank: 2
max_steps: 6
learning_rate: 0.01
eval_fraction: 0.1
checkpoint_every: 3
"""
SHORT = {"rank": 2, "max_steps": 4, "learning_rate": 0.01, "checkpoint_every": 2}
TRACKED = "the-trackers-own-id"
DOCUMENT = "# Ana Orm\n\nShe was born in 1871. She lived in Skarrup. She married Emil.\n"


def write(root):
    rows = [{"question": f"When does ferry {n} sail?", "answer": f"At {n * 5}."} for n in range(20)]
    new = {"architecture": SIZES, "vocab_size": 280, "max_length": 256, "max_steps": 2}
    tunesmith.train("llama-10m", rows, output=root / "scratch", checkpoint_every=0, **USUAL | new)
    tunesmith.prepare(root / "scratch/model", rows, root / "prepared")
    (root / "config.yaml").write_text(CONFIG.replace(ROOT, str(root)))
    run = tunesmith.train(config=root / "config.yaml", output=root / "stopped", **USUAL)
    examples = tunesmith.inspect(root / "scratch/model", rows, limit=0).examples
    expected = {
        "eval_loss_after": run.summary.eval_loss_after,
        "scratch_loss": tunesmith.evaluate(root / "scratch", rows, precision="fp32").loss,
        "examples": [[list(one.ids), list(map(int, one.trained))] for one in examples],
    }
    expected |= write_judged(root) | write_objectives(root, rows) | write_lessons(root)
    (root / "expected.json").write_text(json.dumps(expected).replace(str(root), ROOT))

    # As if it had been killed before its last checkpoint, and without what no release reads.
    for name in ("stopped/adapter", "stopped/checkpoints/step-6", "*/tensorboard"):
        for folder in root.glob(name):
            shutil.rmtree(folder)
    for name in ("stopped/summary.json", "*/report.html", "*/run.log", "*/.tunesmith-lock"):
        for file in root.glob(name):
            file.unlink()
    move(root, str(root), ROOT)


def write_judged(root):
    """A finished classifier with its verdict, and its exports."""
    rows = [{"text": f"Ferry {n} sails.", "label": ["late", "early"][n % 2]} for n in range(24)]
    options = USUAL | SHORT | {"samples": None, "eval_fraction": 0.25, "checkpoint_every": 0}
    options["learning_rate"] = 0.1  # so that, as a teacher, it differs from its base
    run = tunesmith.train(root / "scratch/model", rows, output=root / "judged", **options)
    run.export(root / "exported")
    run.export(root / "exported.gguf", check=False)
    (root / "Modelfile").unlink(missing_ok=True)
    return {"verdict": run.summary.verdict.status, "metrics": run.summary.metrics}


def write_objectives(root, rows):
    """Runs that were stopped half way, with stored scores, rollouts and a tracker's record."""
    pairs = [{"prompt": x["question"], "chosen": x["answer"], "rejected": "No."} for x in rows]
    runs = {
        "dpo": (pairs, {}),
        "distill": (rows, {"teacher": root / "exported", "top_logits": 4}),
        "grpo": (rows, {"reward": "edit_similarity", "generations": 2, "max_new_tokens": 6}),
        "tracked": (rows, {"report_to": "wandb"}),
    }

    def stop(record):
        if record["step"] == 2:
            signal.raise_signal(signal.SIGINT)

    last_steps, model = {}, root / "scratch/model"
    for name, (data, options) in runs.items():
        options = USUAL | SHORT | {"eval_fraction": 0.2} | options
        with mock.patch.dict(CLIENTS, wandb=lambda _: mock.Mock(record=TRACKED)):
            whole = tunesmith.train(model, data, output=root / "whole", **options)
            with suppress(tunesmith.Interrupted):
                tunesmith.train(model, data, output=root / name, callbacks=stop, **options)
        last_steps[name] = last_step(whole)
        shutil.rmtree(whole.path)
    return {"last_steps": last_steps}


def write_lessons(root):
    """The lessons of `teach`, by a writer that follows rules."""
    (root / "ana.md").write_text(DOCUMENT)
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.models, server.seen, server.mishap = ["rule"], [], lambda *_: False
        threading.Thread(target=server.serve_forever, daemon=True).start()
        options = {"teacher": f"http://127.0.0.1:{server.server_port}/v1", "wordings": 3}
        options |= {"output": root / "taught", "write_only": True, "device": "cpu"}
        lessons = tunesmith.teach(root / "scratch/model", root / "ana.md", **options)
        server.shutdown()
    (root / "ana.md").unlink()
    run = tunesmith.teach(root / "scratch/model", lessons, output=root / "whole", **USUAL | SHORT)
    found = {"taught_step": last_step(run)}
    shutil.rmtree(run.path)
    return found


def last_step(run):
    """The last step's loss and gradient norm. GRPO's loss alone is always about 0."""
    record = json.loads((run.path / "metrics.jsonl").read_text().splitlines()[-1])
    return [record["loss"], record["grad_norm"]]


def move(root, old, new):
    """A run names its base by an absolute path, and a checkpoint lists its files' checksums."""
    for file in root.rglob("*"):
        if file.suffix in (".yaml", ".json", ".jsonl", ".md") and old in file.read_text("utf-8"):
            file.write_bytes(file.read_bytes().replace(old.encode(), new.encode()))
    for file in root.rglob("checkpoint.json"):
        manifest = json.loads(file.read_text())
        contents = {name: (file.parent / name).read_bytes() for name in manifest["files"]}
        manifest["files"] = {name: len(content) for name, content in contents.items()}
        if manifest.pop("digest", None):
            manifest["checksums"] = {name: zlib.crc32(x) for name, x in contents.items()}
            signed = json.dumps([manifest], sort_keys=True).encode()
            manifest["digest"] = hashlib.sha256(signed).hexdigest()[:32]
        file.write_text(json.dumps(manifest, indent=2))


if __name__ == "__main__":
    write(Path(sys.argv[1]).resolve())
