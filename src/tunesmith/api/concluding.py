"""The end of every run: score its replies, give its verdict, and write its report."""

import logging
from dataclasses import replace

from tunesmith.config import RunSettings
from tunesmith.data.store import TokenStore
from tunesmith.errors import ConfigError
from tunesmith.evaluation import evidence, user_metric, verdict
from tunesmith.evaluation.metrics import Metric
from tunesmith.evaluation.next_steps import NextSteps
from tunesmith.models.targets import find_target
from tunesmith.reports import live_page, run_page
from tunesmith.runs.folder import RunFolder, Summary, run_around
from tunesmith.setup import defaults
from tunesmith.setup.preprocessing import chat_format

log = logging.getLogger(__name__)


def conclude(folder: RunFolder, summary: Summary, own_metric: Metric | None) -> Summary:
    """The summary with its verdict. A run that has been concluded already is left as it is."""
    is_new = not folder.report.exists() or live_page.is_unfinished(folder.report)
    if is_new and folder.train_tokens.exists():
        summary = _judge_and_report(folder, summary, own_metric)
    elif is_new:
        folder.report.unlink(missing_ok=True)
        log.warning(f"{folder.name} has lost its tokens, and so gets no verdict and no report.")
    if is_new or folder.has_unsent:
        folder.send_and_wait()
    return summary


def _judge_and_report(folder: RunFolder, summary: Summary, metric: Metric | None) -> Summary:
    settings, result = folder.read_settings(), find_target(str(folder.weights()))
    metric = metric or user_metric.open_function(settings.evaluation.metric)
    if metric is None and settings.evaluation.metric != "loss":
        metric = user_metric.built_in(settings.evaluation.metric, lambda: chat_format(result))
    try:
        found = evidence.gather(folder, summary, metric)
    except ConfigError as error:  # from the user's own metric
        then = f"The result is saved, and `{folder.resume_command}` gives its verdict."
        raise ConfigError(error.problem, f"{error.remedy} {then}") from error
    usual_rate = defaults.learning_rate(settings.model.method, result.base, settings.objective.name)
    summary = replace(
        summary, verdict=verdict.judge(found, _next_steps(folder, settings, summary, usual_rate))
    )
    if scored := found.held_out:
        intervals = {name: list(pair) for name, pair in scored.after.intervals.items()}
        own = summary if summary.metric_change else replace(summary, metrics={}, metrics_before={})
        summary = replace(
            summary,
            metrics_before=own.metrics_before | scored.before.metrics,
            metrics=own.metrics | scored.after.metrics,
            intervals=own.intervals | intervals,
        )
    folder.write_summary(summary)
    run_page.write(folder, summary, found)
    return summary


def _next_steps(
    folder: RunFolder, settings: RunSettings, summary: Summary, usual_rate: float
) -> NextSteps:
    config = (
        str(folder.config)
        if folder.is_remote
        else f"{folder.name.rstrip('/')}/{folder.config.name}"
    )
    rate = settings.optimizer.learning_rate if settings.model.from_scratch else usual_rate
    start = settings.model.initial_adapter and run_around(settings.model.initial_adapter)
    return NextSteps(
        folder.name,
        config,
        settings,
        summary.steps,
        folder.has_checkpoint,
        rate,
        len(TokenStore(folder.train_tokens)),
        start.name if start else None,
    )
