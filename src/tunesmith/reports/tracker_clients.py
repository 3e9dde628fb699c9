"""The calls that each tracker's library takes. Their own usage reports are off unless asked for."""

import os
import re
import time
from collections.abc import Callable
from dataclasses import dataclass
from importlib import import_module
from typing import Any, Protocol

Figures = dict[str, float]
Outcome = tuple[Figures, dict[str, str]] | None
"""A finished run's figures and its verdict's texts, or None for a run that was stopped."""

_PROJECT = "tunesmith"


@dataclass(frozen=True, slots=True)
class Opening:
    """What opens a record. `record` is the one to go on with, and `unique` names a new one."""

    project: str | None
    name: str
    unique: str
    record: str | None
    config: dict[str, Any]


class Client(Protocol):
    """One run's record in a tracker."""

    record: str

    def log(self, step: int, figures: Figures) -> None:
        """Add a step's figures."""

    def finish(self, outcome: Outcome) -> None:
        """Close the record, and wait until it has been sent."""


class Wandb:
    def __init__(self, opening: Opening) -> None:
        os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
        wandb = import_module("wandb")
        self.record = opening.record or opening.unique
        is_online = wandb.setup().settings.mode in ("online", "shared")
        if is_online and not wandb.login(prompt=False):
            raise RuntimeError("it has no API key. Run `wandb login`, or set WANDB_MODE=offline")
        self._run = wandb.init(
            project=opening.project or os.environ.get("WANDB_PROJECT") or _PROJECT,
            name=os.environ.get("WANDB_NAME") or opening.name,
            id=self.record,
            resume="allow" if is_online else None,
            reinit="create_new",  # which leaves alone a run that the caller has open
            settings=wandb.Settings(console="off", quiet=True),
        )
        self._run.config.update(opening.config, allow_val_change=True)

    def log(self, step: int, figures: Figures) -> None:
        self._run.log(figures, step=step, commit=True)

    def finish(self, outcome: Outcome) -> None:
        for values in outcome or ():
            self._run.summary.update(values)
        self._run.finish(exit_code=0 if outcome else 1)


class Mlflow:
    def __init__(self, opening: Opening) -> None:
        os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")
        self._entities = import_module("mlflow.entities")
        self._client = client = import_module("mlflow").MlflowClient()
        if opening.record:
            self.record = opening.record
            client.update_run(self.record, "RUNNING")
            return
        name = opening.project or os.environ.get("MLFLOW_EXPERIMENT_NAME") or _PROJECT
        found = client.get_experiment_by_name(name)
        experiment = found.experiment_id if found else client.create_experiment(name)
        self.record = client.create_run(experiment, run_name=opening.name).info.run_id
        params = [self._entities.Param(k, str(v)[:6000]) for k, v in opening.config.items()]
        client.log_batch(self.record, params=params)

    def log(self, step: int, figures: Figures) -> None:
        now, metric = int(1000 * time.time()), self._entities.Metric
        named = {re.sub(r"[^\w./ -]", "_", name): value for name, value in figures.items()}
        self._client.log_batch(self.record, [metric(k, v, now, step) for k, v in named.items()])

    def finish(self, outcome: Outcome) -> None:
        if outcome:
            figures, texts = outcome
            self.log(int(figures["result/steps"]), figures)
            for name, text in texts.items():
                self._client.set_tag(self.record, name, text[:5000])
        self._client.set_terminated(self.record, "FINISHED" if outcome else "KILLED")


class Trackio:
    def __init__(self, opening: Opening) -> None:
        self.record = opening.record or f"{opening.name}-{opening.unique}"
        self._run = import_module("trackio").init(
            opening.project or _PROJECT,
            self.record,
            config=opening.config,
            resume="allow",
            embed=False,
        )

    def log(self, step: int, figures: Figures) -> None:
        self._run.log(figures, step=step)

    def finish(self, outcome: Outcome) -> None:
        if outcome:
            figures, texts = outcome
            self._run.log(figures | texts, step=int(figures["result/steps"]))
        self._run.finish()


CLIENTS: dict[str, Callable[[Opening], Client]] = {
    "wandb": Wandb,
    "mlflow": Mlflow,
    "trackio": Trackio,
}
