"""The commands. Their options are the fields of the models in `config`."""

import dataclasses
import gc
import json
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from cyclopts import App, Parameter

import tunesmith
from tunesmith import config
from tunesmith.cli.flags import flags, given
from tunesmith.storage import format_bytes

app = App(
    name="tunesmith",
    help="Fine-tune a language model with one command.",
    version=tunesmith.__version__,
    default_parameter=Parameter(negative=(), show_default=False),
    result_action="return_value",
    suppress_keyboard_interrupt=False,
)

if TYPE_CHECKING:
    TrainFlags = Any
    TeachFlags = Any
    ResumeFlags = Any
    DataFlags = Any
    EvaluateFlags = Any
    GenerateFlags = Any
    ExportFlags = Any
else:
    TrainFlags = flags(config.TrainOptions)
    TeachFlags = flags(config.TeachOptions)
    ResumeFlags = flags(config.ResumeOptions)
    DataFlags = flags(config.PrepareOptions)
    EvaluateFlags = flags(config.EvaluateOptions)
    GenerateFlags = flags(config.GenerateOptions)
    ExportFlags = flags(config.ExportOptions)

Json = Annotated[bool, Parameter(name="--json", help="Print one JSON object on stdout.")]
_MODEL = Parameter(help="A Hub id, a folder, a YAML config, or a size such as `llama-10m`.")
ModelName = Annotated[str, _MODEL]
Target = Annotated[str, Parameter(help="A run, a checkpoint, a PEFT adapter or a model.")]
ConfigFile = Annotated[
    str | None,
    Parameter(name="--config", help="YAML with options, `model` and `data`. Flags beat it."),
]
Files = Annotated[str, Parameter(help="Files, folders, patterns, URLs or a Hub dataset's id.")]


@app.command(sort_key=0)
def train(
    model: Annotated[str | None, _MODEL] = None,
    /,
    *data: Files,
    output: Annotated[str | None, Parameter(alias="-o", help="The run folder.")] = None,
    config_file: ConfigFile = None,
    overwrite: Annotated[bool, Parameter(help="Replace an earlier run in that folder.")] = False,
    options: TrainFlags = None,
    as_json: Json = False,
) -> None:
    """Fine-tune a model on data."""
    run = _api().train(
        model,
        data or None,
        output=output,
        config=config_file,
        overwrite=overwrite,
        **given(options),
    )
    _report_run(run, as_json)


@app.command(sort_key=0.5)
def teach(
    model: Annotated[str, Parameter(help="A Hub id or a folder.")],
    /,
    *docs: Annotated[
        str, Parameter(help="Markdown, text, PDF, qna.yaml or questions; or a `lessons` folder.")
    ],
    output: Annotated[str | None, Parameter(alias="-o", help="The run folder.")] = None,
    config_file: Annotated[
        str | None, Parameter(name="--config", help="YAML with options. Flags beat it.")
    ] = None,
    overwrite: Annotated[bool, Parameter(help="Replace an earlier run in that folder.")] = False,
    options: TeachFlags = None,
    as_json: Json = False,
) -> None:
    """Teach a model the facts in documents, and measure its recall."""
    result = _api().teach(
        model, docs, output=output, config=config_file, overwrite=overwrite, **given(options)
    )
    if isinstance(result, Path):
        _report_folder(result, as_json, ". To train, run the command again without --write-only")
    else:
        _report_run(result, as_json)


@app.command(sort_key=1)
def resume(
    run: Annotated[str, Parameter(help="The run folder.")],
    /,
    *,
    options: ResumeFlags = None,
    as_json: Json = False,
) -> None:
    """Finish a run that was stopped or killed."""
    _report_run(_api().resume(run, **given(options)), as_json)


@app.command(sort_key=1.5)
def plan(
    model: Annotated[str | None, _MODEL] = None,
    /,
    *data: Files,
    hardware: Annotated[
        str | None,
        Parameter(help="h100-80gb, a100-80gb, a100-40gb, rtx4090, t4, tpu-v5e or m1-16gb."),
    ] = None,
    output: Annotated[str | None, Parameter(alias="-o", show=False)] = None,
    config_file: ConfigFile = None,
    options: TrainFlags = None,
    as_json: Json = False,
) -> None:
    """Work out memory, time and levers, with no weights."""
    from rich.console import Console

    from tunesmith.reports.planning import show_plan

    result = _api().plan(
        model, data or None, hardware=hardware, config=config_file, **given(options)
    )
    if as_json:
        _print_json(dataclasses.asdict(result))
    else:
        Console(highlight=False).print(show_plan(result))


@app.command(sort_key=2)
def inspect(
    model: ModelName,
    /,
    *data: Files,
    limit: Annotated[int, Parameter(help="Examples to show; 0 shows all.", show_default=True)] = 3,
    html: Annotated[str | None, Parameter(help="Write a page with a sample of them.")] = None,
    options: DataFlags = None,
    as_json: Json = False,
) -> None:
    """Show the tokens as training will see them."""
    inspection = _api().inspect(model, data, limit=limit, html=html, **given(options))
    _show(inspection, as_json, soft_wrap=True)


@app.command(sort_key=2.5)
def prepare(
    model: ModelName,
    /,
    *data: Files,
    output: Annotated[str, Parameter(alias="-o", help="A new or empty folder.")],
    overwrite: Annotated[bool, Parameter(help="Replace data that was prepared there.")] = False,
    options: DataFlags = None,
    as_json: Json = False,
) -> None:
    """Tokenise data once, into a folder that is then DATA."""
    folder = _api().prepare(model, data, output, overwrite=overwrite, **given(options))
    _report_folder(folder, as_json, ". Name it as DATA")


@app.command(sort_key=3)
def evaluate(
    target: Target,
    /,
    *,
    data: Annotated[
        list[str] | None, Parameter(consume_multiple=True, help="The data to measure loss on.")
    ] = None,
    options: EvaluateFlags = None,
    as_json: Json = False,
) -> None:
    """Measure loss, recall, or scores on benchmarks."""
    _show(_api().evaluate(target, data, **given(options)), as_json)


@app.command(sort_key=4)
def generate(
    target: Target,
    prompt: Annotated[str, Parameter(help="A question, or text to continue.")],
    /,
    *,
    options: GenerateFlags = None,
    as_json: Json = False,
) -> None:
    """Write one reply."""
    from tunesmith.reports import chatting, terminal

    on_text = None if as_json else chatting.show_text
    with terminal.showing():
        reply = _api().generate(target, prompt, on_text=on_text, **given(options))
        if as_json:
            _print_json({"text": reply.text, "stopped": reply.stopped})
        else:
            print(flush=True)
            chatting.warn_if_cut(reply)


@app.command(sort_key=5)
def chat(target: Target, /, *, options: GenerateFlags = None) -> None:
    """Talk to a model in the terminal."""
    _api().chat(target, **given(options))


@app.command(sort_key=6)
def export(
    target: Target,
    /,
    *,
    output: Annotated[
        str, Parameter(alias="-o", help="A folder, a .gguf file, a URL or hf://user/repo.")
    ],
    options: ExportFlags = None,
    as_json: Json = False,
) -> None:
    """Write a model for transformers, llama.cpp or Ollama, or an adapter."""
    folder = _api().export(target, output, **given(options))
    _report_folder(folder, as_json, ", and read it back")


@app.command(sort_key=6.5)
def import_config(
    *files: Annotated[str, Parameter(help="Its data, trainer and harness YAML files.")],
    output: Annotated[str, Parameter(alias="-o", help="The config file to write.")],
    overwrite: Annotated[bool, Parameter(help="Replace that file.")] = False,
    as_json: Json = False,
) -> None:
    """Turn Cerebras Model Zoo's configs into one of ours."""
    _show(_api().import_config(files, output, overwrite=overwrite), as_json, soft_wrap=True)


@app.command(sort_key=7)
def doctor(*, as_json: Json = False) -> None:
    """Check the installation and the machine."""
    _show(_api().doctor(), as_json)


@cache
def _api() -> Any:
    """Importing torch makes a million lasting objects, which the collector need never look at."""
    gc.disable()
    try:
        import tunesmith.api

        gc.freeze()
    finally:
        gc.enable()
    return tunesmith.api


def _show(result: Any, as_json: bool, soft_wrap: bool = False) -> None:
    from rich.console import Console

    if as_json:
        _print_json(dataclasses.asdict(result))
    else:
        Console(highlight=False).print(result, soft_wrap=soft_wrap)


def _report_folder(folder: Path | str, as_json: bool, ending: str) -> None:
    if isinstance(folder, str):  # a URL
        print(json.dumps({"output": folder}) if as_json else f"Wrote {folder}.")
        return
    paths = sorted(folder.iterdir()) if folder.is_dir() else [folder]
    files = {path.name: path.stat().st_size for path in paths}
    if as_json:
        _print_json({"output": str(folder), "files": list(files), "bytes": sum(files.values())})
    else:
        print(f"Wrote {folder} ({format_bytes(sum(files.values()))}){ending}.")


def _report_run(run: "tunesmith.Run", as_json: bool) -> None:
    from shlex import quote

    from tunesmith.distributed import torchrun
    from tunesmith.reports.outcome import changes
    from tunesmith.reports.terminal import clock, printable

    if torchrun.follows():
        return
    summary = run.summary
    if as_json:
        _print_json({"output": run.output, **dataclasses.asdict(summary)})
        return
    print(
        f"Trained {summary.steps:,} steps on {summary.tokens:,} tokens in "
        f"{clock(summary.train_seconds)}, in {format_bytes(summary.peak_memory_bytes)}."
    )
    for change in changes(summary):
        print(printable(str(change)))
    print(f"Report:    {run.path / 'report.html'}")
    folder = quote(run.output)
    print(f"Try it:    tunesmith chat {folder}\nExport it: tunesmith export {folder} -o my-model")


def _print_json(value: dict[str, Any]) -> None:
    print(json.dumps(value))
