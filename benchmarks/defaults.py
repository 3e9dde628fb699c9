"""Sweep the learning rate and the epochs on real tasks. Results collect in one JSON Lines file.

python benchmarks/defaults.py DATA RESULTS TASK --rates 5e-4 1e-3 --epochs 1 3
python benchmarks/defaults.py DATA RESULTS TASK     # the defaults
python benchmarks/defaults.py DATA RESULTS          # the table
"""

import argparse
import itertools
import json
import tempfile
from pathlib import Path

import yaml
from tasks import TASKS, lines

import tunesmith

TEST_ROWS = 100


def measure(data: Path, task: str, model: str, **options: object) -> dict:
    """Train once, and score the last step's weights on the task's test rows."""
    train, test = TASKS[task](data)
    with tempfile.TemporaryDirectory() as folder:
        run = tunesmith.train(
            f"HuggingFaceTB/SmolLM2-{model}-Instruct",
            train,
            eval_data=test[:TEST_ROWS],
            output=Path(folder, "run"),
            eval_every=0,
            samples=0,
            preserve=0,
            **options,
        )
        last = lines(run.path / "metrics.jsonl")[-1]
        settings = yaml.safe_load((run.path / "config.yaml").read_text())
    chosen = {name: settings[name] for name in ("learning_rate", "epochs", "batch_size")}
    scores = {"loss": last["eval_loss"], "accuracy": last.get("eval_exact_match")}
    return {"task": task, "model": model, **chosen, **scores}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="The folder of public datasets.")
    parser.add_argument("results", type=Path)
    parser.add_argument("task", nargs="?", choices=TASKS)
    parser.add_argument("--model", default="135M")
    parser.add_argument("--rates", type=float, nargs="+", default=[None])
    parser.add_argument("--epochs", type=float, nargs="+", default=[None])
    parser.add_argument("--batch-size", type=int)
    given = parser.parse_args()
    for epochs, rate in itertools.product(given.epochs, given.rates) if given.task else ():
        options = {"learning_rate": rate, "epochs": epochs, "batch_size": given.batch_size}
        result = measure(given.data, given.task, given.model, **options)
        with given.results.open("a") as file:
            file.write(json.dumps(result) + "\n")
    for result in sorted(lines(given.results), key=lambda one: list(one.values())[:5]):
        print(*(f"{v:.4g}" if isinstance(v, float) else v for v in result.values()), sep="\t")


if __name__ == "__main__":
    main()
