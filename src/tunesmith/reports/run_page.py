"""Writing a run's `report.html`, with its results, curves, data and memory, from its folder."""

from collections.abc import Iterator

from tunesmith import shell, storage
from tunesmith.config import RunSettings
from tunesmith.data import validation
from tunesmith.data.store import TokenStore
from tunesmith.evaluation.recall import is_right
from tunesmith.reports import curves, outcome, pages
from tunesmith.reports.terminal import clock
from tunesmith.runs import answers, metrics
from tunesmith.runs.folder import RunFolder, Summary

_MOST_ROWS = 200  # in any one table
_CURVES = {
    "learning_rate": "Learning rate",
    "grad_norm": "Gradient norm",
    "tokens_per_second": "Tokens a second",
}


def write(folder: RunFolder, summary: Summary) -> None:
    settings, tokens = folder.read_settings(), TokenStore(folder.train_tokens)
    asked = answers.read(folder.answers)
    pages.write(
        folder.report,
        "run",
        name=folder.path.name,
        settings=settings,
        summary=summary,
        time=clock(summary.train_seconds),
        changes=list(outcome.changes(summary)),
        charts=list(filter(None, _charts(folder, summary))),
        size=(curves.WIDTH, curves.HEIGHT),
        asked={
            kind: [one for one in asked if one.kind == kind]
            for kind in ("question", "other", "sample")
        },
        is_right=is_right,
        total=validation.total_of(tokens),
        files=tokens.files,
        warnings=validation.warnings_of(tokens),
        duplicates=validation.duplicates(tokens),
        skipped=tokens.skipped,
        most=_MOST_ROWS,
        bytes=storage.format_bytes,
        command=_command(folder, settings),
        config=settings.to_yaml(),
    )


def _charts(folder: RunFolder, summary: Summary) -> Iterator[curves.Chart | None]:
    first: metrics.Row = {"step": 0, **summary.scores_before}
    rows = [first, *metrics.rows_through(folder.path, summary.steps)]

    def points(key: str) -> curves.Points:
        return [(r["step"] or 0, value) for r in rows if (value := r.get(key)) is not None]

    named = {name: points(f"eval_loss/{name}") for name in summary.eval_losses}
    held_out = named or {"held out": points("eval_loss")}
    yield curves.chart("Loss", {"in training": points("loss"), **held_out}, summary.steps)
    for key, title in _CURVES.items():
        yield curves.chart(title, {"": points(key)}, summary.steps)


def _command(folder: RunFolder, settings: RunSettings) -> str:
    """The command that repeats the run. It has a placeholder for data that came from Python."""
    data = [] if settings.data else [settings.model or "MODEL", "DATA"]
    config, again = str(folder.config), f"{folder.path}-again"
    return shell.join(["tunesmith", "train", *data, "--config", config, "-o", again])
