"""Writes the fixtures of a new format version: `python tests/formats/write.py tests/formats/2`.

Those of a released version are never written again.
"""

import json
import shutil
import sys
from pathlib import Path

import tunesmith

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


def write(root):
    rows = [{"question": f"When does ferry {n} sail?", "answer": f"At {n * 5}."} for n in range(20)]
    new = {"architecture": SIZES, "vocab_size": 280, "max_length": 64, "max_steps": 2}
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
    (root / "expected.json").write_text(json.dumps(expected))

    # As if it had been killed before its last checkpoint, and without what no release reads.
    for name in ("stopped/adapter", "stopped/checkpoints/step-6", "*/tensorboard"):
        for folder in root.glob(name):
            shutil.rmtree(folder)
    for name in ("stopped/summary.json", "*/report.html", "*/run.log", "*/.tunesmith-lock"):
        for file in root.glob(name):
            file.unlink()
    move(root, str(root), ROOT)


def move(root, old, new):
    """A run names its base by an absolute path, and a checkpoint lists its files' sizes."""
    for file in [
        *root.rglob("*.yaml"),
        *root.rglob("adapter_config.json"),
        *root.rglob("store.json"),
    ]:
        file.write_text(file.read_text().replace(old, new))
    for file in root.rglob("checkpoint.json"):
        manifest, name = json.loads(file.read_text()), "adapter/adapter_config.json"
        manifest["files"][name] = (file.parent / name).stat().st_size
        file.write_text(json.dumps(manifest, indent=2))


if __name__ == "__main__":
    write(Path(sys.argv[1]).resolve())
