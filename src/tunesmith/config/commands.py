"""The options of the commands other than `train`: flat sets, made of the groups' parts."""

import ipaddress
from typing import Any, Literal

from pydantic import Field, field_validator

from tunesmith.config.base import JsonObject, Options, PathText, Texts
from tunesmith.config.data import FileOptions, TokenOptions
from tunesmith.config.evaluation import MetricOptions, RecallOptions, TaskOptions
from tunesmith.config.machine import Device, DeviceOptions
from tunesmith.config.model import TokenizerOptions
from tunesmith.config.objective import ObjectiveChoice, RewardOptions, TeacherOptions
from tunesmith.config.schemas import schema_text

UNKNOWN_REPLY = "I don't know."

Quantization = Literal[
    "q8_0",
    "q6_k",
    "q5_k_m",
    "q5_k_s",
    "q4_k_m",
    "q4_k_s",
    "q4_0",
    "q3_k_l",
    "q3_k_m",
    "q3_k_s",
    "q2_k",
    "4bit",
    "6bit",
    "8bit",
]


class DataOptions(TokenOptions):
    """The options for reading data and tokenising it."""

    title = RewardOptions.title

    objective: ObjectiveChoice = "auto"


class PrepareOptions(TokenizerOptions, DataOptions):
    """The options of `prepare` and `inspect`."""


class WriteOptions(TeacherOptions):
    """The options for the lessons that `teach` writes."""

    teacher: PathText = None
    """The model that writes the lessons, or the URL of an OpenAI-compatible server, which is then
    sent the documents. Default: MODEL itself."""

    subject: str | None = None
    """What the documents are about. Default: each one's title."""

    wordings: int | None = Field(None, ge=1, le=100)
    """About how many questions to write for a sentence. Default: 12, and down to 6 for long
    documents."""

    unknown_reply: str = UNKNOWN_REPLY
    """What the model learns to say to a question that the documents do not answer. With an empty
    text, it is not taught to decline."""

    write_only: bool = False
    """Write the lessons and stop before training, so that you can read or edit them."""


class ResumeOptions(Options):
    """The options of `resume`. Changing where it runs plans the memory options again."""

    epochs: float | None = Field(None, gt=0, le=1e9)
    """Change the run's length to this many epochs in all. It may be any point that the run has not
    passed."""

    max_steps: int | None = Field(None, ge=1, le=2**40)
    """Change the run's length to this many steps in all. It may be any step that the run has not
    passed."""

    device: Device | None = None
    """Resume on this kind of device. Default: the run's own."""

    devices: int | None = Field(None, ge=1, le=2**16)
    """Resume with this many workers. Default: as many as before."""

    ray: str | None = None
    """Resume on the Ray cluster at this address, or with `none` on this machine."""

    memory: str | None = None
    """Plan the memory options again, for this budget, as `3GiB`."""

    reward_timeout: float | None = Field(None, gt=0, le=86400)
    """Wait this many seconds for a reward function from now on."""

    max_broken: float | None = Field(None, ge=0, le=1)
    """For a stream: the fraction of rows that may be broken, too long or cut."""

    keep_data: bool = False
    """If the data has changed, resume with the tokens that the run stored."""

    @property
    def changes(self) -> dict[str, Any]:
        """The options that were given and that replace the run's own settings."""
        return self.flat(exclude={"keep_data", "epochs", "max_steps"}, exclude_none=True)


class MeasureOptions(RewardOptions, MetricOptions, RecallOptions, TaskOptions, DataOptions):
    """The options of `Model.evaluate`."""


class EvaluateOptions(DeviceOptions, MeasureOptions):
    """The options of `evaluate`."""


class CompareOptions(DeviceOptions, RewardOptions, MetricOptions, DataOptions):
    """The options of `compare`."""

    trained_rows: bool = False
    """Also score rows that a model was trained on, which flatter it."""


class ReplyOptions(Options):
    """The options for generating a reply."""

    title = "The reply"

    system: str | None = None
    """The system prompt. Default: the one that a run was trained with."""

    max_new_tokens: int = Field(512, ge=1)
    """The maximum number of tokens in a reply."""

    temperature: float = Field(0.0, ge=0)
    """The sampling temperature. 0, or anything below 1e-6, is greedy decoding."""

    top_p: float = Field(1.0, gt=0, le=1)
    """Nucleus sampling: sample from the likeliest tokens whose probabilities add up to this."""

    top_k: int = Field(0, ge=0, le=2**31)
    """Sample from only this many of the likeliest tokens. 0 is off."""

    min_p: float = Field(0.0, ge=0, le=1)
    """Sample only from tokens whose probability is at least this share of the likeliest one's."""

    repetition_penalty: float = Field(1.0, ge=0.01, le=100)
    """Above 1, make the tokens of the prompt and of the reply so far less likely, as transformers
    does."""

    presence_penalty: float = Field(0.0, ge=-2, le=2)
    """Subtract this from the logit of each token that the reply has used, as OpenAI does."""

    frequency_penalty: float = Field(0.0, ge=-2, le=2)
    """Subtract this from a token's logit for each time that the reply has used it."""

    seed: int | None = Field(None, ge=0, lt=2**63)
    """The random seed, which makes sampling repeatable."""

    chat_template_kwargs: JsonObject | None = None
    """Arguments for the chat template, as a JSON object such as `{"enable_thinking": false}`.
    Default: those that a run's rows shared."""

    raw: bool = False
    """Continue the prompt as plain text, without the chat template."""

    fetch_images: bool = False
    """Download the images that are named by a URL."""


class SchemaOptions(Options):
    """The options that keep a reply to a JSON Schema."""

    title = ReplyOptions.title

    json_schema: str | None = Field(None, alias="schema")
    """Keep each reply to this JSON Schema: a file, or the JSON itself. In Python, also a dict or a
    pydantic model."""

    known_schema: bool = False
    """Keep each reply to the JSON Schema that the run's answers share."""

    @field_validator("json_schema", mode="before")
    @classmethod
    def _as_json(cls, value: object) -> str:
        return schema_text(value)


class GenerateOptions(DeviceOptions, SchemaOptions, ReplyOptions):
    """The options of `generate` and `chat`."""


class RowOptions(SchemaOptions, ReplyOptions, FileOptions):
    """The options of `Model.predict`."""

    prompt_column: str | None = None
    """The column that holds the prompt, or several, as `title,body`. Default: the run's own, or
    else found by its name."""

    known_labels: bool = False
    """Keep each reply to the labels that the run was trained on, and add its probability."""

    labels: Texts = Field(None, min_length=2)
    """Keep each reply to these labels, and add its probability."""

    overwrite: bool = False
    """Replace the output, and any unfinished predictions with other options."""


class PredictOptions(DeviceOptions, RowOptions):
    """The options of `predict`."""

    title = DeviceOptions.title

    devices: int | None = Field(None, ge=1, le=2**16)
    """The number of workers that share the rows, each with a GPU or a share of the cores.
    Default: 1."""

    ray: str | None = None
    """Run the workers on a Ray cluster: its address, `auto`, or `local` to start one."""


class ServeOptions(DeviceOptions):
    """The options of `serve`."""

    port: int = Field(8000, ge=0, lt=2**16)
    """The port; 0 takes any that is free."""

    host: str = Field("127.0.0.1", min_length=1)
    """The address to listen on. Any but this machine's loopback needs `api_key`."""

    api_key: str | None = Field(None, min_length=1)
    """The key that clients must send. Default: $TUNESMITH_API_KEY, or none."""

    base: bool = True
    """Also serve the model that each TARGET was tuned from."""

    max_length: int | None = Field(None, ge=4)
    """The most tokens in a prompt and its reply together. Default: 4096, or the model's context
    length if that is shorter."""

    max_batch: int = Field(32, ge=1, le=512)
    """The most replies that one base model writes at once, if memory allows."""

    max_queue: int = Field(256, ge=1)
    """The most replies that may wait. Requests beyond that get a 429."""


class ExportOptions(Options):
    """The options of `export`."""

    to: Literal["hf", "adapter", "gguf", "mlx", "mlx-adapter"] | None = None
    """The format: `hf` is a merged model for transformers, `adapter` the LoRA adapter alone for
    PEFT, `gguf` a file for llama.cpp and Ollama, and `mlx` and `mlx-adapter` a merged model and an
    adapter for mlx-lm. Default: gguf if the destination ends in `.gguf`, or else hf."""

    dtype: Literal["auto", "fp32", "bf16", "fp16", "f32", "f16"] = "auto"
    """The dtype of the exported weights. `auto` keeps the stored dtype, unless rounding to it would
    lose part of the fine-tune; for GGUF it is fp16."""

    quantize: Quantization | None = None
    """Quantise the weights. 4bit, 6bit and 8bit are for MLX. The other types are for GGUF, and all
    of them but q8_0 need `llama-quantize`."""

    check: bool = True
    """Compare the export's outputs with the trained model's on a few prompts."""

    overwrite: bool = False
    """Replace an earlier export."""

    public: bool = False
    """Allow a public repository on the Hub. Without it, a new one is private."""

    def kind_of(self, output: str) -> str:
        return self.to or ("gguf" if output.lower().endswith(".gguf") else "hf")

    system: str | None = None
    """The system prompt that the export uses when a chat has none. Default: the one that the run
    was trained with."""

    allow_failed: bool = False
    """Upload a run whose verdict says that training failed."""

    @field_validator("dtype")
    @classmethod
    def _takes_llama_cpps_names(cls, value: str) -> str:
        return {"f32": "fp32", "f16": "fp16"}.get(value, value)

    @field_validator("quantize", mode="before")
    @classmethod
    def _takes_4_bits(cls, value: object) -> object:
        return "4bit" if value == "nf4" else value  # training's aliases make nf4 of 4 and 4bit


def is_loopback(host: str) -> bool:
    """Whether a name or an address can only mean this machine."""
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"
