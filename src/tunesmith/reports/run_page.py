"""Writing a run's `report.html`, with its verdict, answers, charts, data and memory."""

from typing import get_args

from tunesmith import shell, storage
from tunesmith.config import RunSettings
from tunesmith.data import validation
from tunesmith.data.store import TokenStore
from tunesmith.evaluation.metrics import TITLES, Scores
from tunesmith.evaluation.questions import is_right
from tunesmith.evaluation.record import Evidence
from tunesmith.reports import charts, outcome, pages
from tunesmith.reports.terminal import clock
from tunesmith.runs import answers, metrics, rollouts
from tunesmith.runs.answers import Answer, Kind
from tunesmith.runs.folder import RunFolder, Summary
from tunesmith.setup.objective import NAMES

_MOST_ROWS = 200  # in any one table


def write(folder: RunFolder, summary: Summary, evidence: Evidence) -> None:
    """Write the page of a run that has its verdict."""
    settings, tokens = evidence.settings, TokenStore(folder.train_tokens)
    warnings = validation.warnings_of(tokens)
    if folder.eval_tokens.exists():
        held_out = TokenStore(folder.eval_tokens)
        warnings += validation.warnings_of(held_out) + validation.mismatches(tokens, held_out)
    first: metrics.Row = {"step": 0, **summary.scores_before}
    rows = [first, *metrics.rows_through(folder.path, summary.steps)]
    pages.write(
        folder.report,
        "run",
        name=folder.path.name,
        settings=settings,
        summary=summary,
        time=clock(summary.train_seconds),
        changes=list(outcome.changes(summary)),
        charts=charts.of_run(rows, summary.steps),
        asked=_marked(answers.read(folder.answers), evidence),
        objective=NAMES[summary.objective],
        groups=rollouts.read(folder.rollouts),
        confusions=evidence.held_out.after.confusions if evidence.held_out else [],
        total=validation.total_of(tokens),
        files=tokens.files,
        warnings=warnings,
        duplicates=validation.duplicates(tokens),
        skipped=tokens.skipped,
        most=_MOST_ROWS,
        thumbnails=pages.Thumbnails(),
        bytes=storage.format_bytes,
        command=_command(folder, settings),
        config=settings.to_yaml(),
    )


def _marked(asked: list[Answer], evidence: Evidence) -> dict[str, list[tuple[Answer, str, str]]]:
    """Each kind's answers, with the style of the reply before and after. Wrong ones come first."""
    kinds = {
        kind: [a for a in asked if a.kind == kind and a.after is not None]
        for kind in get_args(Kind)
    }
    marks = {kind: [("", "")] * len(some) for kind, some in kinds.items()}
    for kind, (holding, lacking) in {"question": ("good", "bad"), "other": ("bad", "")}.items():
        marks[kind] = [
            (
                holding if is_right(a, a.before) else lacking,
                holding if is_right(a, a.after) else lacking,
            )
            for a in kinds[kind]
        ]
    if scored := evidence.held_out:
        marks["held_out"] = list(zip(_styles(scored.before), _styles(scored.after), strict=True))
    if evidence.trained:
        marks["trained"] = [("", style) for style in _styles(evidence.trained)]
    rows = {k: [(a, *m) for a, m in zip(kinds[k], marks[k], strict=True)] for k in kinds}
    return rows | {"held_out": sorted(rows["held_out"], key=lambda row: row[2] == "good")}


def _styles(scores: Scores) -> list[str]:
    """Right or wrong. The user's own metric has no such thing, unless it gives only 0 and 1."""
    if scores.name not in TITLES and not {*scores.rows} <= {0, 1}:
        return [""] * len(scores.rows)
    return ["good" if value == 1 else "bad" for value in scores.rows]


def _command(folder: RunFolder, settings: RunSettings) -> str:
    """The command that repeats the run. It has a placeholder for data that came from Python."""
    data = [] if settings.data.sources else [settings.model.name or "MODEL", "DATA"]
    config, again = str(folder.config), f"{folder.path}-again"
    return shell.join(["tunesmith", "train", *data, "--config", config, "-o", again])
