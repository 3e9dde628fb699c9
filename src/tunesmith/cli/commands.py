"""The commands: each one's arguments and help. `flags` adds its options.

These functions are only parsed against. `main` hands their arguments, by name, to the public
function of the same name.
"""

from collections.abc import Callable
from typing import Annotated, Any

from cyclopts import App, Group, Parameter

import tunesmith
from tunesmith.cli.flags import COMMON, OPTIONS, OTHER, TRAINING, flags, group, sections

Command = Callable[..., None]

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
    str | None, Parameter(help="YAML with options, `model` and `data`. Flags override it.")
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
    config: ConfigFile = None,
    overwrite: OverwriteRun = False,
    trust_config: TrustConfig = False,
    options: Any = None,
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


@command("teach MODEL DOCS...")
def teach(
    model: Annotated[str, Parameter(help="A Hub id or a folder.")],
    /,
    *docs: Annotated[
        str, Parameter(help="Markdown, text, PDF, qna.yaml or questions; or a `lessons` folder.")
    ],
    output: RunFolder = None,
    config: Annotated[str | None, Parameter(help="YAML with options. Flags override it.")] = None,
    overwrite: OverwriteRun = False,
    trust_config: TrustConfig = False,
    options: Any = None,
    as_json: Json = False,
) -> None:
    """Teach a model the facts in documents, and measure its recall.

    Unlike `train`, its defaults are 3 epochs, a batch size of 8 and an alpha of 8 times the rank,
    and a teacher only writes the questions.

    ```
    tunesmith teach Qwen/Qwen3-0.6B handbook.md -o runs/handbook
    ```
    """


@command("resume RUN")
def resume(
    run: Annotated[str, Parameter(help="The run folder.")],
    /,
    *,
    trust_config: TrustConfig = False,
    options: Any = None,
    as_json: Json = False,
) -> None:
    """Finish a run that was stopped or killed, or change its length, from its last checkpoint.

    ```
    tunesmith resume runs/first
    tunesmith resume runs/first --epochs 8
    ```
    """


@command("plan MODEL [DATA...]")
def plan(
    model: Annotated[str | None, _MODEL] = None,
    /,
    *data: Files,
    hardware: Annotated[
        str | None,
        Parameter(
            help="Plan for another machine, such as rtx4060, rx9070xt, h100-80gb, m4-24gb or "
            "cuda-48gb,tflops=150,host=128gb."
        ),
    ] = None,
    output: Annotated[str | None, Parameter(alias="-o", show=False)] = None,
    config: ConfigFile = None,
    trust_config: TrustConfig = False,
    options: Any = None,
    as_json: Json = False,
) -> None:
    """Estimate a run's memory and time, without downloading the weights.

    ```
    tunesmith plan Qwen/Qwen3-8B --hardware t4 --method qlora
    ```
    """


@command("inspect MODEL DATA...")
def inspect(
    model: ModelName,
    /,
    *data: Files,
    limit: Annotated[int, Parameter(help="Examples to show; 0 shows all.", show_default=True)] = 3,
    html: Annotated[str | None, Parameter(help="Write a page with a sample of them.")] = None,
    trust_config: TrustConfig = False,
    options: Any = None,
    as_json: Json = False,
) -> None:
    """Show the tokens as training will see them, and which ones carry loss.

    ```
    tunesmith inspect Qwen/Qwen3-0.6B faq.csv --limit 5
    ```
    """


@command("prepare MODEL DATA... -o FOLDER")
def prepare(
    model: ModelName,
    /,
    *data: Files,
    output: Annotated[str, Parameter(alias="-o", help="A new or empty folder.")],
    overwrite: Annotated[bool, Parameter(help="Replace data that was prepared there.")] = False,
    trust_config: TrustConfig = False,
    options: Any = None,
    as_json: Json = False,
) -> None:
    """Tokenise data once, into a folder that can then be given as DATA.

    ```
    tunesmith prepare Qwen/Qwen3-0.6B corpus/ -o tokens
    ```
    """


@command("evaluate TARGET [--data FILE...]")
def evaluate(
    target: Target,
    /,
    *,
    data: Annotated[
        list[str] | None, Parameter(consume_multiple=True, help="The data to score it on.")
    ] = None,
    options: Any = None,
    as_json: Json = False,
) -> None:
    """Measure accuracy or another metric, loss, recall of facts, or scores on benchmarks.

    ```
    tunesmith evaluate runs/first --data test.jsonl --tasks winogrande
    ```
    """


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
    options: Any = None,
    as_json: Json = False,
) -> None:
    """Put runs and their base side by side, with a paired test of each difference.

    ```
    tunesmith compare runs/first runs/second --data test.csv --html compare.html
    ```
    """


@command("generate TARGET PROMPT")
def generate(
    target: Target,
    prompt: Annotated[str | None, Parameter(help="A question, or text to continue.")] = None,
    /,
    *,
    image: Annotated[
        list[str] | None, Parameter(help="An image to show with the prompt. It may be repeated.")
    ] = None,
    options: Any = None,
    as_json: Json = False,
) -> None:
    """Write one reply.

    ```
    tunesmith generate runs/first "Who sails the ferry?"
    ```
    """


@command("chat TARGET")
def chat(target: Target, /, *, options: Any = None) -> None:
    """Talk to a model in the terminal.

    ```
    tunesmith chat runs/first --temperature 0.7
    ```
    """


@command("predict TARGET FILE... -o OUTPUT")
def predict(
    target: Target,
    /,
    *data: Files,
    output: Annotated[
        str, Parameter(alias="-o", help="A .jsonl, .json, .csv, .tsv, .xlsx or .parquet file.")
    ],
    options: Any = None,
    as_json: Json = False,
) -> None:
    """Answer each row of a file, and write the rows again with a `prediction`.

    ```
    tunesmith predict runs/first tickets.csv -o routed.csv --known-labels
    ```
    """


@command("serve TARGET...")
def serve(*targets: Target, options: Any = None) -> None:
    """Serve models through OpenAI's API, with a page that chats with two side by side.

    ```
    tunesmith serve runs/first runs/second --port 8000
    ```
    """


@command("export TARGET -o OUTPUT")
def export(
    target: Target,
    /,
    *,
    output: Annotated[
        str, Parameter(alias="-o", help="A folder, a .gguf file, a URL or hf://user/repo.")
    ],
    options: Any = None,
    as_json: Json = False,
) -> None:
    """Write a model or an adapter for transformers, PEFT, llama.cpp, Ollama or mlx-lm.

    ```
    tunesmith export runs/first -o my-model
    tunesmith export runs/first -o my-model.gguf --quantize q8_0
    tunesmith export runs/first -o my-mlx --to mlx --quantize 4bit
    ```
    """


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


@command("doctor")
def doctor(*, as_json: Json = False) -> None:
    """Check the installation and the machine.

    ```
    tunesmith doctor --json
    ```
    """
