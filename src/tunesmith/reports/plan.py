"""The terminal output of `tunesmith plan`."""

from dataclasses import fields

from rich import box
from rich.console import Group
from rich.table import Table
from rich.text import Text

from tunesmith.config.hardware import data_sheet
from tunesmith.memory.estimate import Memory
from tunesmith.memory.plan import Plan
from tunesmith.memory.search import MARGIN
from tunesmith.progress import rough
from tunesmith.storage import format_bytes

_CAPTION = "Each column is one phase at its peak. By then, the logits may have been freed.\n"


def show_plan(plan: Plan) -> Group:
    """A plan as a table of memory by phase, and then whether it fits, and its disk and time."""
    peak, budget = format_bytes(plan.peak_memory_bytes), format_bytes(plan.budget_bytes)
    if plan.devices > 1:
        budget += " for each worker"
    fit = Text(f"It fits: {peak} of {budget}.", "bold green")
    if not plan.fits:
        fit = Text(f"It does not fit with {MARGIN:.0%} to spare: {peak} of {budget}.", "bold red")
    time = f"about {rough(plan.step_seconds)} a step"
    if plan.seconds:
        time = f"about {rough(plan.seconds)} for {plan.steps:,} steps"
    disk = ", ".join(f"{format_bytes(n)} for the {part}" for part, n in plan.disk_bytes.items())
    lines = [f"Memory options: {plan.describe_levers()}.", f"Disk: {disk}.", f"Time: {time}."]
    if plan.naive_memory.total > plan.budget_bytes:
        lines.append(_explain_naive(plan))
    if not plan.measured:
        lines.append(
            f"These are estimates for a 16-bit rate of {data_sheet(plan.hardware).half_tflops:g} "
            f"TFLOPS, with {format_bytes(plan.host_budget_bytes)} free on the host. "
            f"Nothing was run on {plan.hardware}."
        )
    heading = (
        f"{plan.parameters:,} parameters, {plan.trainable_parameters:,} of them trained, in "
        f"{plan.precision} on {plan.hardware}, with sequences of up to {plan.longest:,} tokens."
    )
    return Group(Text(heading), _table(plan), fit, *map(Text, lines + plan.suggestions))


def _table(plan: Plan) -> Table:
    device, host = (", device", ", host") if "training" in plan.host_memory else ("", "")
    columns = {phase + device: memory for phase, memory in plan.device_memory.items()}
    columns |= {phase + host: memory for phase, memory in plan.host_memory.items()}
    table = Table("GiB", box=box.SIMPLE_HEAD, caption=_CAPTION, caption_justify="left")
    for title in columns:
        table.add_column(title, justify="right")
    for part in [*(field.name for field in fields(Memory)), "total"]:
        sizes = (getattr(memory, part) / 2**30 for memory in columns.values())
        cells = (f"{size:.2f}" if size else "-" for size in sizes)
        table.add_row(part, *cells, style="bold" if part == "total" else "")
    return table


def _explain_naive(plan: Plan) -> str:
    """A sentence on where the memory of a plain training loop would go."""
    naive = plan.naive_memory
    state = naive.weights + naive.gradients + naive.optimizer
    if plan.trainable_parameters == plan.parameters:
        why = "16 bytes a parameter (an fp32 weight, its gradient and AdamW's two moments)"
    else:
        why = f"the whole model in {plan.precision}, with the adapter and its optimizer,"
    return (
        f"A plain training loop needs {format_bytes(naive.total)} ({naive.total / 1e9:.0f} GB): "
        f"{why} comes to {format_bytes(state)}, every layer's activations to "
        f"{format_bytes(naive.activations)}, and all the logits to {format_bytes(naive.logits)}."
    )
