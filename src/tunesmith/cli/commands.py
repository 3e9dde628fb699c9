"""The commands: each one's arguments and help, and what it prints. `flags` adds its options."""

import dataclasses
import gc
import json
import logging
import os
import sys
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext, redirect_stdout
from functools import cache
from pathlib import Path
from typing import Annotated, Any

from cyclopts import App, Group, Parameter

import tunesmith
from tunesmith.cli.flags import COMMON, OPTIONS, OTHER, TRAINING, flags, group, sections
from tunesmith.config.aliases import aliases_for
from tunesmith.config.translating import translate
from tunesmith.errors import ConfigError, shell_word
from tunesmith.reports import terminal
from tunesmith.storage import format_bytes

log = logging.getLogger(__name__)

Command = Callable[..., None]
Keywords = Mapping[str, Any]
NO_OPTIONS: Keywords = {}

app = App(
    name="tunesmith",
    help="""Fine-tune a language model with one command.

    ```
    tunesmith train Qwen/Qwen3-0.6B chats.jsonl -o runs/first
    tunesmith chat runs/first
    tunesmith export runs/first -o my-model
    ```
    """,
    version=tunesmith.__version__,
    default_parameter=Parameter(negative=(), show_default=False),
    group_arguments=Group("Arguments", sort_key=0),
    group_parameters=group(COMMON),
)

_MODEL = Parameter(
    help="A Hub id, a folder, a run, an adapter, a YAML config, or a size such as `llama-10m`."
)
_OTHER = group(OTHER)

Json = Annotated[
    bool, Parameter(name="--json", help="Print one JSON object on stdout.", group=_OTHER)
]
ModelName = Annotated[str, _MODEL]
Target = Annotated[str, Parameter(help="A run, a checkpoint, a PEFT adapter or a model.")]
Files = Annotated[str, Parameter(help="Files, folders, patterns, URLs or a Hub dataset's id.")]
RunFolder = Annotated[
    str | None, Parameter(alias="-o", help="The run folder. Default: a new one in `runs`.")
]
ConfigFile = Annotated[
    str | None,
    Parameter(name="--config", help="YAML with options, `model` and `data`. Flags override it."),
]
OverwriteRun = Annotated[
    bool, Parameter(help="Replace an earlier run in the run folder.", group=_OTHER)
]
TrustConfig = Annotated[
    bool,
    Parameter(
        help="Let a config file or a run folder name code to run, and servers to send data to.",
        group=_OTHER,
    ),
]


def command(usage: str) -> Callable[[Command], Command]:
    """Register a command. Its parameter `options` stands for its flags in `OPTIONS`."""
    name = usage.split()[0]

    def register(function: Command) -> Command:
        epilogue = ""
        if name in OPTIONS:
            function.__annotations__["options"] = flags(name)
            if len(sections(name)) > 1:
                epilogue = f"For every option, run `tunesmith {name} --help-all`."
        if name in TRAINING:
            epilogue += " Flags of transformers, TRL, Axolotl and Unsloth work too, as `--bf16`."
        line = f"Usage: tunesmith {usage} [OPTIONS]"
        return app.command(function, usage=line, sort_key=len([*app]), help_epilogue=epilogue)

    return register


@command("train MODEL DATA...")
def train(
    model: Annotated[str | None, _MODEL] = None,
    /,
    *data: Files,
    output: RunFolder = None,
    config_file: ConfigFile = None,
    overwrite: OverwriteRun = False,
    trust_config: TrustConfig = False,
    options: Keywords = NO_OPTIONS,
    as_json: Json = False,
) -> None:
    """Fine-tune a model by SFT, on preferences, from a teacher or by rewards, or pre-train one.

    ```
    tunesmith train Qwen/Qwen3-0.6B chats.jsonl -o runs/first
    tunesmith train Qwen/Qwen3-8B faq.csv --method qlora --lr 1e-4
    tunesmith train runs/first pairs.jsonl -o runs/dpo
    tunesmith train runs/first prompts.jsonl --reward rewards.py:score
    ```
    """
    keywords = _with_arguments(options, model=model, data=list(data) or None)
    with _only_json_on_stdout(as_json):
        run = _api("train")(
            output=output,
            config=config_file,
            overwrite=overwrite,
            trust_config=trust_config,
            **keywords,
        )
    _report_run(run, as_json)


@command("teach MODEL DOCS...")
def teach(
    model: Annotated[str, Parameter(help="A Hub id or a folder.")],
    /,
    *docs: Annotated[
        str, Parameter(help="Markdown, text, PDF, qna.yaml or questions; or a `lessons` folder.")
    ],
    output: RunFolder = None,
    config_file: Annotated[
        str | None, Parameter(name="--config", help="YAML with options. Flags override it.")
    ] = None,
    overwrite: OverwriteRun = False,
    trust_config: TrustConfig = False,
    options: Keywords = NO_OPTIONS,
    as_json: Json = False,
) -> None:
    """Teach a model the facts in documents, and measure its recall.

    Unlike `train`, its defaults are 3 epochs, a batch size of 8 and an alpha of 8 times the rank,
    and a teacher only writes the questions.

    ```
    tunesmith teach Qwen/Qwen3-0.6B handbook.md -o runs/handbook
    ```
    """
    keywords = {**options, "trust_config": trust_config}
    with _only_json_on_stdout(as_json):
        result = _api("teach")(
            model, docs, output=output, config=config_file, overwrite=overwrite, **keywords
        )
    if isinstance(result, Path):
        _report_folder(result, as_json, ". To train, run the command again without --write-only")
    else:
        _report_run(result, as_json)


@command("resume RUN")
def resume(
    run: Annotated[str, Parameter(help="The run folder.")],
    /,
    *,
    trust_config: TrustConfig = False,
    options: Keywords = NO_OPTIONS,
    as_json: Json = False,
) -> None:
    """Finish a run that was stopped or killed, or change its length, from its last checkpoint.

    ```
    tunesmith resume runs/first
    tunesmith resume runs/first --epochs 8
    ```
    """
    with _only_json_on_stdout(as_json):
        result = _api("resume")(run, trust_config=trust_config, **options)
    _report_run(result, as_json)


@command("plan MODEL [DATA...]")
def plan(
    model: Annotated[str | None, _MODEL] = None,
    /,
    *data: Files,
    hardware: Annotated[
        str | None,
        Parameter(
            help="Plan for another machine: h100-80gb, a100-80gb, a100-40gb, rtx4090, t4, "
            "tpu-v5e or m1-16gb."
        ),
    ] = None,
    output: Annotated[str | None, Parameter(alias="-o", show=False)] = None,
    config_file: ConfigFile = None,
    trust_config: TrustConfig = False,
    options: Keywords = NO_OPTIONS,
    as_json: Json = False,
) -> None:
    """Estimate a run's memory and time, without downloading the weights.

    ```
    tunesmith plan Qwen/Qwen3-8B --hardware t4 --method qlora
    ```
    """
    keywords = _with_arguments(options, model=model, data=list(data) or None)
    result = _api("plan")(
        hardware=hardware, config=config_file, trust_config=trust_config, **keywords
    )
    if as_json:
        _print_json(dataclasses.asdict(result))
    else:
        from tunesmith.reports.plan import show_plan

        terminal.show(show_plan(result))


@command("inspect MODEL DATA...")
def inspect(
    model: ModelName,
    /,
    *data: Files,
    limit: Annotated[int, Parameter(help="Examples to show; 0 shows all.", show_default=True)] = 3,
    html: Annotated[str | None, Parameter(help="Write a page with a sample of them.")] = None,
    trust_config: TrustConfig = False,
    options: Keywords = NO_OPTIONS,
    as_json: Json = False,
) -> None:
    """Show the tokens as training will see them, and which ones carry loss.

    ```
    tunesmith inspect Qwen/Qwen3-0.6B faq.csv --limit 5
    ```
    """
    inspection = _api("inspect")(
        model, data, limit=limit, html=html, trust_config=trust_config, **options
    )
    _show(inspection, as_json, soft_wrap=True)


@command("prepare MODEL DATA... -o FOLDER")
def prepare(
    model: ModelName,
    /,
    *data: Files,
    output: Annotated[str, Parameter(alias="-o", help="A new or empty folder.")],
    overwrite: Annotated[bool, Parameter(help="Replace data that was prepared there.")] = False,
    trust_config: TrustConfig = False,
    options: Keywords = NO_OPTIONS,
    as_json: Json = False,
) -> None:
    """Tokenise data once, into a folder that can then be given as DATA.

    ```
    tunesmith prepare Qwen/Qwen3-0.6B corpus/ -o tokens
    ```
    """
    folder = _api("prepare")(
        model, data, output, overwrite=overwrite, trust_config=trust_config, **options
    )
    _report_folder(folder, as_json, ". Name it as DATA")


@command("evaluate TARGET")
def evaluate(
    target: Target,
    /,
    *,
    data: Annotated[
        list[str] | None, Parameter(consume_multiple=True, help="The data to score it on.")
    ] = None,
    options: Keywords = NO_OPTIONS,
    as_json: Json = False,
) -> None:
    """Measure accuracy or another metric, loss, recall of facts, or scores on benchmarks.

    ```
    tunesmith evaluate runs/first --data test.jsonl --tasks winogrande
    ```
    """
    keywords = _with_arguments(options, data=data)
    result = _api("evaluate")(target, **keywords)
    from tunesmith.reports.outcome import show_evaluation

    _show(result if as_json else show_evaluation(result), as_json)


@command("compare TARGET...")
def compare(
    *targets: Target,
    data: Annotated[
        list[str] | None,
        Parameter(
            consume_multiple=True,
            help="The data to score them on. Default: the rows that the first one held out.",
        ),
    ] = None,
    html: Annotated[str | None, Parameter(help="Write a page with the rows that differ.")] = None,
    options: Keywords = NO_OPTIONS,
    as_json: Json = False,
) -> None:
    """Put runs and their base side by side, with a paired test of each difference.

    ```
    tunesmith compare runs/first runs/second --data test.csv --html compare.html
    ```
    """
    keywords = _with_arguments(options, data=data)
    _show(_api("compare")(targets, html=html, **keywords), as_json)


@command("generate TARGET PROMPT")
def generate(
    target: Target,
    prompt: Annotated[str | None, Parameter(help="A question, or text to continue.")] = None,
    /,
    *,
    image: Annotated[
        list[str] | None, Parameter(help="An image to show with the prompt. It may be repeated.")
    ] = None,
    options: Keywords = NO_OPTIONS,
    as_json: Json = False,
) -> None:
    """Write one reply.

    ```
    tunesmith generate runs/first "Who sails the ferry?"
    ```
    """
    if prompt is None and not image:
        raise ConfigError("generate needs a PROMPT.", "Put it after the model, in quotes.")
    write = _api("generate")
    prompt = prompt or ""
    from tunesmith.reports import conversation

    with terminal.showing():
        if os.path.isfile(prompt):  # noqa: PTH113 (never raises)
            log.warning(
                "The prompt is a file's name, and is answered as text. To score the rows in that "
                f"file: tunesmith evaluate {shell_word(target)} --data {shell_word(prompt)}\n"
                f"To answer them: tunesmith predict {shell_word(target)} {shell_word(prompt)} "
                "-o answers.jsonl"
            )
        on_text = None if as_json else conversation.show_text
        reply = write(target, prompt, images=image or (), on_text=on_text, **options)
        if as_json:
            _print_json({"text": reply.text, "stopped": reply.stopped})
        else:
            print(flush=True)
            conversation.warn_if_cut(reply)


@command("chat TARGET")
def chat(target: Target, /, *, options: Keywords = NO_OPTIONS) -> None:
    """Talk to a model in the terminal.

    ```
    tunesmith chat runs/first --temperature 0.7
    ```
    """
    _api("chat")(target, **options)


@command("predict TARGET FILE... -o OUTPUT")
def predict(
    target: Target,
    /,
    *data: Files,
    output: Annotated[
        str, Parameter(alias="-o", help="A .jsonl, .json, .csv, .tsv, .xlsx or .parquet file.")
    ],
    options: Keywords = NO_OPTIONS,
    as_json: Json = False,
) -> None:
    """Answer each row of a file, and write the rows again with a `prediction`.

    ```
    tunesmith predict runs/first tickets.csv -o routed.csv --known-labels
    ```
    """
    _show(_api("predict")(target, data, output, **options), as_json, soft_wrap=True)


@command("serve TARGET...")
def serve(*targets: Target, options: Keywords = NO_OPTIONS) -> None:
    """Serve models through OpenAI's API, with a page that chats with two side by side.

    ```
    tunesmith serve runs/first runs/second --port 8000
    ```
    """
    _api("serve")(targets, **options)


@command("export TARGET -o OUTPUT")
def export(
    target: Target,
    /,
    *,
    output: Annotated[
        str, Parameter(alias="-o", help="A folder, a .gguf file, a URL or hf://user/repo.")
    ],
    options: Keywords = NO_OPTIONS,
    as_json: Json = False,
) -> None:
    """Write a merged model for transformers, GGUF for llama.cpp and Ollama, or a PEFT adapter.

    ```
    tunesmith export runs/first -o my-model
    tunesmith export runs/first -o my-model.gguf --quantize q8_0
    ```
    """
    folder = _api("export")(target, output, **options)
    _report_folder(folder, as_json, ", and read it back")


@command("import-config FILES... -o CONFIG")
def import_config(
    *files: Annotated[str, Parameter(help="The other tool's config, and any files that it needs.")],
    output: Annotated[str, Parameter(alias="-o", help="The config file to write.")],
    overwrite: Annotated[bool, Parameter(help="Replace that file.")] = False,
    as_is: Annotated[
        bool, Parameter(help="Import it even if keys that decide what is learned are left out.")
    ] = False,
    as_json: Json = False,
) -> None:
    """Convert a config of Axolotl, LLaMA-Factory or Cerebras Model Zoo.

    ```
    tunesmith import-config params.yaml -o config.yaml
    ```
    """
    imported = _api("import_config")(files, output, overwrite=overwrite, as_is=as_is)
    _show(imported, as_json, soft_wrap=True)


@command("doctor")
def doctor(*, as_json: Json = False) -> None:
    """Check the installation and the machine.

    ```
    tunesmith doctor --json
    ```
    """
    _show(_api("doctor")(), as_json)


def _with_arguments(keywords: Keywords, **arguments: Any) -> dict[str, Any]:
    """Adds MODEL and DATA, which may also have come as `--model`, `--dataset` and the like."""
    typed = {name for name in keywords if name in arguments or name in aliases_for(arguments)}
    named = translate({name: keywords[name] for name in typed}, arguments)
    for name, value in arguments.items():
        if value is not None and named.setdefault(name, value) != value:
            raise ConfigError(f"{name.upper()} is given twice.", "Leave one out.")
    return {name: value for name, value in keywords.items() if name not in typed} | named


@cache
def _api(name: str) -> Any:
    """A public function, imported with the garbage collector off: torch makes a million objects."""
    gc.disable()
    try:
        function = getattr(tunesmith, name)
        gc.freeze()
    finally:
        gc.enable()
    return function


def _only_json_on_stdout(as_json: bool) -> AbstractContextManager[object]:
    """Trackers, rewards and callbacks may print."""
    return redirect_stdout(sys.stderr) if as_json else nullcontext()


def _show(result: Any, as_json: bool, soft_wrap: bool = False) -> None:
    if as_json:
        public = {field.name for field in dataclasses.fields(result) if field.repr}
        _print_json({k: v for k, v in dataclasses.asdict(result).items() if k in public})
    else:
        terminal.show(result, soft_wrap)


def _report_folder(folder: Path | str, as_json: bool, ending: str) -> None:
    if isinstance(folder, str):  # a URL
        print(json.dumps({"output": folder}) if as_json else f"Wrote {terminal.one_line(folder)}.")
        return
    paths = sorted(folder.iterdir()) if folder.is_dir() else [folder]
    files = {path.name: path.stat().st_size for path in paths}
    if as_json:
        _print_json({"output": str(folder), "files": list(files), "bytes": sum(files.values())})
    else:
        print(f"Wrote {terminal.one_line(folder)} ({format_bytes(sum(files.values()))}){ending}.")


def _report_run(run: "tunesmith.Run", as_json: bool) -> None:
    from tunesmith.distributed import torchrun
    from tunesmith.reports import outcome

    if torchrun.follows():
        return
    summary = run.summary
    if as_json:
        _print_json({"output": run.output, **dataclasses.asdict(summary)})
    else:
        print(outcome.describe(summary, run.path))


def _print_json(value: dict[str, Any]) -> None:
    print(json.dumps(value))
