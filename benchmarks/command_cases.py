"""The cases of commands.py: each command's input, and the peer or limit that it is set beside.

`CASES`, at the end, is the table. Inputs are made when first needed, and kept in the work folder.
"""

import csv
import json
import platform
import shutil
import socket
import subprocess
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache, partial
from itertools import cycle, islice
from pathlib import Path

import yaml
from processes import HERE, run_json
from tasks import Rows, lines, shuffled
from workloads import write_jsonl

SMOL_135M = "HuggingFaceTB/SmolLM2-135M-Instruct"
SMOL_360M = "HuggingFaceTB/SmolLM2-360M-Instruct"
SMOL_1_7B = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
SMOL_VLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
HYBRID, MIXTURE = "qwen3.5-200m", "qwen3-moe-small"  # shapes in random_models.py

# The peers hold nothing out, write no samples and have no term that preserves chat.
TRAINING = {"rank": 16, "alpha": 32, "batch_size": 8, "epochs": 1, "learning_rate": 2e-4}
TRAINING |= {"schedule": "constant", "warmup": 0, "max_length": 2048, "shuffle": False}
TRAINING |= {"eval_fraction": 0, "samples": 0, "preserve": 0, "checkpoint_every": 0}
TRAINING |= {"device": "cpu"}
PORT = "{port}"  # in a server's arguments, stands for a free port


@dataclass(frozen=True)
class Load:
    """What a server is asked: conversations of user turns, by so many clients at once."""

    conversations: list[list[str]]
    max_new_tokens: int
    clients: int = 1


@dataclass(frozen=True)
class Peer:
    """Another program that does the same work, or a limit, whose name then begins `limit:`."""

    name: str
    command: list[object]
    settings: tuple[str, ...] = ("",)  # alternative flags, the likeliest to be fastest first
    load: Load | None = None
    weights: Path | None = None  # the file or folder that it reads in place of the job's model


@dataclass(frozen=True)
class Job:
    """One call of tunesmith, from which both the command line and the Python call are made."""

    command: str
    arguments: list[object]
    options: dict[str, object]
    peers: list[Peer]
    model: str | None = None
    stdin: str = ""
    load: Load | None = None
    is_refused: bool = False
    starts_from: Path | None = None  # a folder that is copied to the output beforehand


@dataclass(frozen=True)
class Inputs:
    """The data, the work folder, the peers' precision, and what is made from them."""

    data: Path
    work: Path
    precision: str
    threads: int

    @property
    def output(self) -> Path:
        """The folder that every side writes in, which is emptied before each run."""
        return self.work / "output"

    def made(self, name: str, make: Callable[[Path], object]) -> Path:
        """A path in a folder of its own, which is made again if making it was interrupted."""
        folder = self.work / "made" / name
        if not (folder / "done").exists():
            shutil.rmtree(folder, ignore_errors=True)
            folder.mkdir(parents=True)
            make(folder / name)
            (folder / "done").touch()
        return folder / name

    def rows(self, rows: Rows) -> Path:
        return write_jsonl(self.work / "rows.jsonl", rows)

    def config(self, settings: dict, name: str) -> Path:
        (path := self.work / f"{name}.json").write_text(json.dumps(settings))
        return path

    def model(self, name: str) -> str:
        """A Hub id, now downloaded, or the folder of a random model."""
        if name not in (HYBRID, MIXTURE):
            files_of(name)
            return name
        from random_models import random_model

        return str(self.made(name, lambda path: random_model(name, path.parent, SMOL_135M)))

    def adapter(self, model: str) -> Path:
        def make(path: Path) -> None:
            import torch
            from random_models import random_adapter

            torch.manual_seed(0)
            random_adapter(self.model(model), path)

        return self.made(f"{Path(model).name}-adapter", make)

    def gguf(self, model: str, tuned: bool) -> Path:
        source = self.adapter(model) if tuned else self.model(model)
        name = f"{Path(model).name}{'-tuned' * tuned}.gguf"
        return self.made(name, lambda path: tunesmith("export", source, "-o", path, "--no-check"))


@cache
def files_of(model: str) -> Path:
    """The folder with a model's files, which are downloaded if need be."""
    from huggingface_hub import snapshot_download

    wanted = ["*.json", "*.safetensors", "*.txt", "*.jinja"]
    return Path(model if Path(model).is_dir() else snapshot_download(model, allow_patterns=wanted))


def tunesmith(*arguments: object) -> None:
    run_json("-m", "tunesmith", *arguments, "--json")


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def script(name: str, *arguments: object) -> list[object]:
    return [sys.executable, HERE / name, *arguments]


# Rows. Each function gives a whole file's, in a fixed random order.


def exchange(question: str, answer: str) -> dict:
    prompt = [{"role": "user", "content": question.strip()}]
    return {"prompt": prompt, "completion": [{"role": "assistant", "content": answer.strip()}]}


def faq(data: Path) -> Rows:
    """Questions about COVID-19, with answers of very uneven length."""
    with (data / "covid_faq.csv").open(encoding="utf-8", newline="") as file:
        return shuffled([exchange(row["question"], row["answer"]) for row in csv.DictReader(file)])


def instructions(data: Path) -> Rows:
    """Short instructions with short answers."""
    rows = json.loads((data / "polite_preferences.json").read_text("utf-8"))
    return shuffled([exchange(f"{r['instruction']}\n\n{r['input']}", r["chosen"]) for r in rows])


def labelled(data: Path) -> Rows:
    """Good and bad answers, in chats so short that TRL's default length cuts none."""
    rows = [
        {"prompt": row["messages"][:-1], "completion": row["messages"][-1:], "label": row["label"]}
        for row in json.loads((data / "kto_en_demo.json").read_text("utf-8"))
    ]
    return shuffled([row for row in rows if len(json.dumps(row)) < 900])


def pairs(data: Path) -> Rows:
    """Pairs of answers to one turn, so short that TRL's default length cuts none."""
    rows = [
        {"prompt": [{"role": "user", "content": row["conversations"][0]["value"]}]}
        | {k: [{"role": "assistant", "content": row[k]["value"]}] for k in ("chosen", "rejected")}
        for row in json.loads((data / "dpo_en_demo.json").read_text("utf-8"))
        if len(row["conversations"]) == 1
    ]
    return shuffled([row for row in rows if len(json.dumps(row)) < 1500])


def questions(rows: Rows) -> list[str]:
    """Each on one line, as `chat` reads them."""
    return [" ".join(row["prompt"][0]["content"].split()) for row in rows]


# Commands that load no weights.

BARE_PYTHON = Peer("limit: starting Python", [sys.executable, "-c", ""])


def show_help(_: Inputs) -> Job:
    return Job("--help", [], {}, [BARE_PYTHON])


def doctor(_: Inputs) -> Job:
    limit = Peer("limit: importing torch", [sys.executable, "-c", "import torch"])
    return Job("doctor", [], {}, [limit])


def chats(inputs: Inputs, rows: int) -> Path:
    """Numbered, so that none is dropped as a repeat."""
    chosen = islice(cycle(shuffled(faq(inputs.data) + instructions(inputs.data))), rows)
    numbered = [
        [turn | {"content": f"{n}. {turn['content']}"} for turn in r["prompt"] + r["completion"]]
        for n, r in enumerate(chosen)
    ]
    return inputs.rows([{"messages": messages} for messages in numbered])


def mistake(inputs: Inputs, rows: int) -> Job:
    arguments = [inputs.model(SMOL_135M), chats(inputs, rows)]
    options = {"output": inputs.output / "run", "learning_rat": 1e-4}
    return Job("train", arguments, options, [BARE_PYTHON], is_refused=True)


def import_config(inputs: Inputs, datasets: int) -> Job:
    axolotl = {"base_model": SMOL_135M, "adapter": "lora", "lora_r": 16, "lora_alpha": 32}
    axolotl |= {"lora_target_linear": True, "sequence_len": 2048, "learning_rate": 2e-4}
    axolotl |= {"micro_batch_size": 2, "gradient_accumulation_steps": 4, "num_epochs": 1}
    axolotl["datasets"] = [{"path": f"part{n}.jsonl", "type": "alpaca"} for n in range(datasets)]
    (config := inputs.work / "axolotl.yaml").write_text(yaml.safe_dump(axolotl))
    output = inputs.output / "config.yaml"
    limit = Peer("limit: rewriting the YAML", script("bare_limits.py", "rewrite", config, output))
    return Job("import-config", [config], {"output": output}, [limit])


def read_data(command: str, inputs: Inputs, rows: int) -> Job:
    data, tokenizer = chats(inputs, rows), files_of(SMOL_135M) / "tokenizer.json"
    options = {"output": inputs.output / "tokens"} if command == "prepare" else {}
    bare = script("bare_limits.py", "tokenise", tokenizer, data, *options.values())
    return Job(command, [SMOL_135M, data], options, [Peer("limit: the tokenizer", bare)], SMOL_135M)


# Training.


def trl(inputs: Inputs, name: str, model: str, data: Path, settings: dict, *flags: object) -> list:
    config = inputs.config(settings | {"precision": inputs.precision}, "peer")
    precision = [] if name == "trl_peer.py" else ["--precision", inputs.precision]
    cast = ["--no-input-cast"] if inputs.precision == "bf16" else []
    return script(name, model, data, config, *precision, *cast, "-o", inputs.output / "run", *flags)


def micro_batches(*sizes: int) -> tuple[str, ...]:
    return tuple(f"--batch {size}" for size in sizes)


PADDING_FREE = "--batch 8 --padding-free"
SHORT_ROWS = (PADDING_FREE, *micro_batches(8, 4, 1))
UNEVEN_ROWS = (*micro_batches(1, 2), "--batch 2 --padding-free", "--batch 4 --padding-free")
PADDED_ONLY = micro_batches(8, 4, 1)  # a recurrent state would cross rows that have no padding
WITH_EXPERTS = tuple(f"{b} --experts {e}" for e in ("grouped_mm", "eager") for b in SHORT_ROWS[:2])
QUANTISED = tuple(f"{flags} --nf4" for flags in SHORT_ROWS)


def train(
    model: str,
    source: Callable[[Path], Rows],
    peer_settings: tuple[str, ...],
    inputs: Inputs,
    rows: int,
    peer_script: str = "trl_peer.py",
    **more: object,
) -> Job:
    model, data = inputs.model(model), inputs.rows(source(inputs.data)[:rows])
    settings = TRAINING | more
    peer = Peer("TRL", trl(inputs, peer_script, model, data, settings), peer_settings)
    options = {"output": inputs.output / "run", "config": inputs.config(settings, "ours")}
    return Job("train", [model, data], options, [peer], model)


def train_images(inputs: Inputs, rows: int) -> Job:
    """Both sides start from one adapter on the text model. Images are 512 pixels wide."""

    def first_adapter(path: Path) -> None:
        from images import stock
        from peft import LoraConfig, get_peft_model

        lora = LoraConfig(r=16, lora_alpha=32, target_modules=r".*text_model.*_proj")
        get_peft_model(stock(), lora).save_pretrained(path)

    def formulas(data: Path) -> Rows:
        folder = data / "latex_images"
        found = lines(folder / "latex_test.jsonl")
        return [row | {"images": [str(folder / name) for name in row["images"]]} for row in found]

    more = {"max_image_size": 512}
    more["initial_adapter"] = str(inputs.made("image-adapter", first_adapter))
    sizes = micro_batches(4, 8, 1)
    job = train(SMOL_VLM, formulas, sizes, inputs, rows, "trl_images_peer.py", **more)
    return replace(job, options=job.options | {"data_root": inputs.data / "latex_images"})


def train_preferences(objective: str, inputs: Inputs, rows: int) -> Job:
    """TRL's KTO needs at least two rows in a micro-batch."""
    source, sizes = (labelled, (2, 4, 8)) if objective == "kto" else (pairs, (1, 2, 4))
    more = {"objective": objective, "learning_rate": 1e-5, "schedule": "cosine", "warmup": 0.05}
    peer = "trl_objective_peer.py"
    return train(SMOL_135M, source, micro_batches(*sizes), inputs, rows, peer, **more)


def resume(inputs: Inputs, rows: int) -> Job:
    """Each side goes on from its own checkpoint of step 1, and saves another at the end."""
    model, chosen = inputs.model(SMOL_135M), instructions(inputs.data)[:rows]
    data = inputs.made(f"resume-{rows}.jsonl", lambda path: write_jsonl(path, chosen))
    whole = TRAINING | {"checkpoint_every": "auto"}  # which saves after the last step
    first_step = whole | {"epochs": TRAINING["batch_size"] / rows}

    def start_ours(path: Path) -> None:
        tunesmith("train", model, data, "-o", path, "--config", inputs.config(first_step, "ours"))

    def start_trl(path: Path) -> None:
        flags = [*PADDING_FREE.split(), "--save-checkpoint", "-o", path]
        run_json(*trl(inputs, "trl_peer.py", model, data, first_step, *flags)[1:])

    ours = inputs.made(f"resume-{rows}", start_ours)
    checkpoint = inputs.made(f"resume-{rows}-{inputs.precision}-trl", start_trl) / "checkpoint-1"
    flags = [*PADDING_FREE.split(), "--save-checkpoint", "--resume", checkpoint]
    peer = Peer("TRL", trl(inputs, "trl_peer.py", model, data, whole, *flags))
    return Job("resume", [inputs.output / "run"], {"epochs": 1}, [peer], model, starts_from=ours)


def teach(inputs: Inputs, paragraphs: int) -> Job:
    """Nothing else writes lessons. The limit only trains on them, and measures no recall."""
    model = inputs.model(SMOL_135M)
    parts = (inputs.data / "squad/sky.md").read_text("utf-8").split("\n\n")
    (document := inputs.work / "sky.md").write_text("\n\n".join(parts[: 1 + paragraphs]), "utf-8")

    def write_lessons(path: Path) -> None:
        tunesmith("teach", model, document, "-o", path, "--wordings", 2, "--write-only")

    lessons = lines(inputs.made(f"teach-{paragraphs}", write_lessons) / "lessons/train.jsonl")
    rows = [exchange(row.get("question", ""), row.get("answer") or row["text"]) for row in lessons]
    command = trl(inputs, "trl_peer.py", model, inputs.rows(rows), TRAINING)
    limit = Peer("limit: TRL on lessons already written", command, SHORT_ROWS)
    options = {"output": inputs.output / "run", "wordings": 2, "epochs": 1}
    return Job("teach", [model, document], options, [limit], model)


# Using a tuned model, which is a random LoRA adapter on a real base.


def stock(inputs: Inputs, job: str, model: str, settings: tuple[str, ...], *more: object) -> Peer:
    command = script("inference_peer.py", job, model, inputs.adapter(model), *more)
    return Peer("transformers", [*command, "--precision", inputs.precision], settings)


@cache
def llama_cpp_name(inputs: Inputs) -> str:
    """conda-forge's build for x86 has only SSE3, and is a weak peer. The table must say so."""
    command = ["llama-completion", "-m", inputs.gguf(SMOL_135M, tuned=False), "-p", "a", "-n", "1"]
    command += ["-no-cnv", "--offline", "-t", "1"]
    said = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True).stderr
    is_weak = platform.machine() == "x86_64" and b"AVX2 = 1" not in said
    return "llama.cpp, SLOW BUILD without AVX2" if is_weak else "llama.cpp"


def llama_server(inputs: Inputs, model: str, load: Load) -> Peer:
    """It has the tuned model already merged, in f16, and is started for this load alone."""
    context = 512 * sum(map(len, load.conversations[: load.clients]))
    file = inputs.gguf(model, tuned=True)
    command = ["llama-server", "-m", file, "-t", inputs.threads]
    command += ["--host", "127.0.0.1", "--port", PORT, "-np", load.clients, "-c", context]
    command += ["--offline", "--no-ui", "--no-warmup", "--fit", "off", "--device", "none"]
    return Peer(llama_cpp_name(inputs), command, ("-fa off", "-fa on"), load, file)


def ollama(inputs: Inputs, model: str, load: Load) -> Peer:
    """It has the same file as llama.cpp, and picks kernels for this CPU however it was built."""

    def program(home: Path, port: object) -> list[str]:
        own = {"HOME": home, "OLLAMA_MODELS": home / "store", "OLLAMA_HOST": f"127.0.0.1:{port}"}
        own |= {"OLLAMA_NO_CLOUD": 1, "OLLAMA_NUM_PARALLEL": load.clients}
        own["OLLAMA_CONTEXT_LENGTH"] = 512 * len(load.conversations[0])
        return ["env", *(f"{name}={value}" for name, value in own.items()), "ollama"]

    def create(home: Path) -> None:
        home.mkdir()
        exported = inputs.gguf(model, tuned=True).with_name("Modelfile")
        recipe = exported.with_name("Threads.Modelfile")
        recipe.write_text(f"{exported.read_text()}\nPARAMETER num_thread {inputs.threads}\n")
        command = program(home, free_port())
        quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        with subprocess.Popen([*command, "serve"], **quiet) as server:
            try:
                while subprocess.run([*command, "list"], **quiet).returncode:
                    if server.poll() is not None:
                        sys.exit("`ollama serve` did not start.")
                    time.sleep(0.1)
                subprocess.run([*command, "create", "tuned", "-f", recipe], check=True, **quiet)
            finally:
                server.terminate()

    home = inputs.made(f"{Path(model).name}-ollama-{inputs.threads}", create)
    return Peer("Ollama", [*program(home, PORT), "serve"], load=load, weights=home)


def score(command: str, inputs: Inputs, rows: int) -> Job:
    """The loss alone. `predict` is the case for writing many replies."""
    data = inputs.rows(faq(inputs.data)[:rows])
    peer = stock(inputs, command, SMOL_135M, micro_batches(4, 1, 8, 16), data)
    options = {"data": data, "metric": "loss", "samples": 0}
    return Job(command, [inputs.adapter(SMOL_135M)], options, [peer], SMOL_135M)


def predict(inputs: Inputs, rows: int) -> Job:
    asked, output = questions(instructions(inputs.data)[:rows]), inputs.output / "replies.jsonl"
    data = inputs.rows([{"question": question} for question in asked])
    more = [data, "-o", output, "--max-new-tokens", 32]
    peer = stock(inputs, "predict", SMOL_135M, micro_batches(64, 32, 128), *more)
    options = {"output": output, "max_new_tokens": 32}
    return Job("predict", [inputs.adapter(SMOL_135M), data], options, [peer], SMOL_135M)


def converse(command: str, inputs: Inputs, model: str, tokens: int, turns: int = 1) -> Job:
    asked = questions(faq(inputs.data)[:turns])
    data = inputs.rows([{"question": question} for question in asked])
    settings = ("--unmerged", "") if command == "generate" else ("", "--unmerged")
    peers = [
        stock(inputs, "chat", model, settings, data, "--max-new-tokens", tokens),
        *(server(inputs, model, Load([asked], tokens)) for server in (llama_server, ollama)),
    ]
    target, options = inputs.adapter(model), {"max_new_tokens": tokens}
    if command == "generate":
        return Job(command, [target, asked[0]], options, peers, model)
    return Job(command, [target], options, peers, model, stdin="\n".join(asked) + "\n")


def serve(inputs: Inputs, requests: int, clients: int) -> Job:
    """From starting the server to its last reply."""
    load = Load([[question] for question in questions(faq(inputs.data)[:requests])], 32, clients)
    options = {"host": "127.0.0.1", "port": PORT, "base": False}
    peers = [server(inputs, SMOL_135M, load) for server in (llama_server, ollama)]
    return Job("serve", [inputs.adapter(SMOL_135M)], options, peers, SMOL_135M, load=load)


def export_merged(inputs: Inputs, model: str, check: bool = False) -> Job:
    """In bf16 on any CPU, as the base is stored."""
    adapter, output = inputs.adapter(model), inputs.output / "model"
    flags = ["-o", output, "--precision", "bf16", *["--check"] * check]
    peer = Peer("PEFT", script("inference_peer.py", "export", model, adapter, *flags))
    options = {"output": output, "dtype": "bf16", "check": check}
    return Job("export", [adapter], options, [peer], model)


def export_gguf(inputs: Inputs, model: str) -> Job:
    """llama.cpp starts from a base and an adapter that are GGUF already, which favours it."""
    adapter, output = inputs.adapter(model), inputs.output / "model.gguf"
    lora = inputs.made(f"{adapter.name}.gguf", partial(write_gguf_adapter, model, adapter))
    base = inputs.gguf(model, tuned=False)
    command = ["llama-export-lora", "-m", base, "--lora", lora, "-o", output, "-t", inputs.threads]
    peer = Peer(llama_cpp_name(inputs), command, weights=base)
    return Job("export", [adapter], {"output": output, "check": False}, [peer], model)


def write_gguf_adapter(model: str, adapter: Path, path: Path) -> None:
    """A Llama's LoRA adapter, as llama.cpp's convert_lora_to_gguf.py would write it."""
    import gguf
    from safetensors.numpy import load_file

    config = json.loads((files_of(model) / "config.json").read_text())
    alpha = json.loads((adapter / "adapter_config.json").read_text())["lora_alpha"]
    heads = {"q_proj": config["num_attention_heads"], "k_proj": config["num_key_value_heads"]}
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_type(gguf.GGUFType.ADAPTER)
    writer.add_string(gguf.Keys.Adapter.TYPE, "lora")
    writer.add_float32(gguf.Keys.Adapter.LORA_ALPHA, alpha)
    for key, weight in load_file(adapter / "adapter_model.safetensors").items():
        layer, factor, _ = key.removeprefix("base_model.model.").rsplit(".", 2)
        if factor == "lora_B" and (count := heads.get(layer.rpartition(".")[2])):
            # llama.cpp's RoPE pairs neighbouring rows, where transformers' pairs the two halves.
            halves = weight.reshape(count, 2, -1, weight.shape[1])
            weight = halves.swapaxes(1, 2).reshape(weight.shape)
        writer.add_tensor(f"{names.get_name(layer)}.weight.{factor.lower()}", weight)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


@dataclass(frozen=True)
class Case:
    """`job` takes the `Inputs` and the keywords of one size. With no input, there is no `large`."""

    job: Callable[..., Job]
    small: dict[str, object]
    large: dict[str, object] | None


def by_rows(job: Callable[..., Job], small: int, large: int) -> Case:
    return Case(job, {"rows": small}, {"rows": large})


def by_model(job: Callable[..., Job], **both: object) -> Case:
    return Case(job, {"model": SMOL_135M, **both}, {"model": SMOL_1_7B, **both})


CASES = {
    "help": Case(show_help, {}, None),
    "doctor": Case(doctor, {}, None),
    "mistake": by_rows(mistake, 100, 30_000),
    "import-config": Case(import_config, {"datasets": 1}, {"datasets": 200}),
    "inspect": by_rows(partial(read_data, "inspect"), 100, 30_000),
    "prepare": by_rows(partial(read_data, "prepare"), 100, 30_000),
    "plan": by_rows(partial(read_data, "plan"), 100, 30_000),
    "train": by_rows(partial(train, SMOL_135M, faq, UNEVEN_ROWS), 8, 40),
    "train-1.7b": by_rows(partial(train, SMOL_1_7B, instructions, SHORT_ROWS), 8, 24),
    "train-qlora": by_rows(
        partial(train, SMOL_360M, instructions, QUANTISED, quantize="nf4"), 8, 24
    ),
    "train-images": by_rows(train_images, 8, 24),
    "train-hybrid": by_rows(partial(train, HYBRID, instructions, PADDED_ONLY), 8, 32),
    "train-moe": by_rows(partial(train, MIXTURE, instructions, WITH_EXPERTS), 8, 48),
    "train-kto": by_rows(partial(train_preferences, "kto"), 8, 24),
    "train-dpo": by_rows(partial(train_preferences, "dpo"), 8, 16),
    "resume": by_rows(resume, 16, 48),
    "teach": Case(teach, {"paragraphs": 1}, {"paragraphs": 2}),
    "evaluate": by_rows(partial(score, "evaluate"), 8, 96),
    "compare": by_rows(partial(score, "compare"), 8, 48),
    "predict": by_rows(predict, 8, 128),
    "generate": by_model(partial(converse, "generate"), tokens=32),
    "chat": Case(partial(converse, "chat", model=SMOL_135M, tokens=48), {"turns": 2}, {"turns": 6}),
    "serve": Case(serve, {"requests": 4, "clients": 1}, {"requests": 48, "clients": 16}),
    "export": by_model(export_merged),
    "export-checked": by_model(partial(export_merged, check=True)),
    "export-gguf": by_model(export_gguf),
}
