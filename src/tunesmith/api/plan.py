"""`plan`: the memory and time that a run would take, with no weights downloaded."""

import logging
from functools import partial
from typing import TYPE_CHECKING, Unpack

from tunesmith.api.arguments import settings_of, sources_of, split_callables
from tunesmith.config.hardware import data_sheet
from tunesmith.config.keywords import PlanKeywords
from tunesmith.data.sources.find import Data, PathLike
from tunesmith.data.sources.source import MapRecord
from tunesmith.errors import DataError
from tunesmith.reports import terminal
from tunesmith.runs import trust
from tunesmith.setup.conflicts import reconciled

if TYPE_CHECKING:
    from tunesmith.memory.plan import Plan

log = logging.getLogger(__name__)


@terminal.showing()
def plan(
    model: PathLike | None = None,
    data: Data | None = None,
    *,
    hardware: str | None = None,
    eval_data: Data | None = None,
    config: PathLike | None = None,
    trust_config: bool = False,
    map_record: MapRecord | None = None,
    **options: Unpack[PlanKeywords],
) -> "Plan":
    """Work out the memory and time of `train` with these arguments, without downloading weights.

    `hardware` names another machine. With no data, every example is `max_length` tokens.
    """
    given, _ = split_callables(options)
    asked = settings_of(model, config, given, trust_config, (*trust.READING, "custom_objective"))
    reconciled(asked)  # to refuse a mistake before torch is imported
    if hardware:
        data_sheet(hardware)
    sources = None
    try:
        if data is not None or asked.data.sources:
            sources, eval_sources, asked = sources_of(data, eval_data, asked, map_record)
    except DataError as error:
        if data is not None:
            raise
        # A config file may be for another machine, which has the data.
        log.warning(f"{error.problem} So each example is taken to be `max_length` tokens.")
    from tunesmith.setup.resolve import plan_without_data, resolve_run
    from tunesmith.setup.run_spec import named_hardware
    from tunesmith.synthesis import answering

    remote = partial(named_hardware, hardware) if hardware else None
    if sources is None:
        return plan_without_data(asked, remote)
    if answering.is_needed(asked, sources):
        log.warning("The teacher has yet to write the answers, so each takes `max_length` tokens.")
        return plan_without_data(asked, remote)
    return resolve_run(asked, sources, eval_sources, remote).plan
