"""Every command, on a small and a large input, beside its peer or its limit: worst ratio first.

python benchmarks/commands.py DATA WORK [--cases 'train*' serve] [--sizes small] [--repeats 3]

The cases are in command_cases.py. WORK takes about 18 GiB. llama.cpp and Ollama must be on PATH or
in .runtimes/bin. Only a llama.cpp built for this CPU is a fair peer, so put one first on PATH.

Each run is added to the results file as it ends, and the table is of that whole file. The same
command therefore goes on after an interruption, `--repeats 0` only prints, and a new measurement
needs a new `--results`.

The sides take turns in fresh, offline processes. The command line's time is the whole process's,
beside the peer's whole process. Python's time is that of the call once its libraries are imported,
beside the peer's time after its imports, or all of it for a program with no such time.
Both end when the output is on disk. Weights are in the page cache. tunesmith's cache holds no
tokens or lessons. It does hold compiled kernels and checks of the model, from one untimed run, so
a first use is slower than the table says.

A peer has several settings, such as micro-batch sizes. Only the first is run unless `--search`
is given, and from then on the fastest in the results file is the one that is run and shown.
"""

import argparse
import compileall
import hashlib
import json
import os
import shutil
import statistics
import subprocess
import sys
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from fnmatch import fnmatch
from http.client import HTTPConnection
from pathlib import Path

from command_cases import CASES, PORT, Inputs, Job, Load, Peer, files_of, free_port
from processes import HERE

import tunesmith

CLI, PYTHON = "command line", "Python"
TIMEOUT_SECONDS = 900

# The Python side. It prints when its imports ended, and then its figures.
CALL = """
import json, sys, time
import tunesmith
name, arguments, options = json.loads(sys.argv[1])
function = getattr(tunesmith, name)
if name not in ("inspect", "prepare", "import_config") and "learning_rat" not in options:
    import tunesmith.api.launch, tunesmith.setup.saved_model  # as a peer has imported its libraries
print(json.dumps({"imported": (started := time.monotonic())}), flush=True)
try:
    result = function(*arguments, **options)
except tunesmith.TunesmithError as error:
    print(json.dumps({"seconds": time.monotonic() - started}))
    print(error, file=sys.stderr)
    sys.exit(2)
seconds = time.monotonic() - started
characters = lambda texts: sum(len(text.strip()) for text in texts)
work = {
    "train": lambda: result.summary.tokens,
    "inspect": lambda: result.tokens,
    "evaluate": lambda: result.loss,
    "compare": lambda: result.models[-1].loss,
    "generate": lambda: characters([result.text]),
    "chat": lambda: characters(turn["content"] for turn in result[1::2]),
    "predict": lambda: characters(json.loads(row)["prediction"] for row in open(result.output)),
}.get(name, lambda: None)()
print("\\n" + json.dumps({"seconds": seconds, "work": work}))
"""


class SideError(Exception):
    """A process failed, so its time means nothing."""


FAILURES = (SideError, OSError, subprocess.CalledProcessError, SystemExit)  # `run_json` exits


def command_line(job: Job) -> list[object]:
    words = [sys.executable, "-m", "tunesmith", job.command, *job.arguments]
    for name, value in job.options.items():
        flag = name.replace("_", "-")
        if isinstance(value, bool):
            words.append(f"--{flag}" if value else f"--no-{flag}")
        else:
            words += [f"--{flag}", value]
    return words


def python_call(job: Job) -> list[object]:
    call = json.dumps([job.command.replace("-", "_"), job.arguments, job.options], default=str)
    return [sys.executable, "-c", CALL, call.replace(f'"{PORT}"', PORT)]


def request(port: int, path: str, body: dict | None = None) -> dict:
    with closing(HTTPConnection("127.0.0.1", port, timeout=TIMEOUT_SECONDS)) as connection:
        headers = {"Content-Type": "application/json"}
        connection.request("POST" if body else "GET", path, body and json.dumps(body), headers)
        response = connection.getresponse()
        if response.status != 200:
            raise ConnectionError(f"{response.status}: {response.read().decode()}")
        return json.load(response)


def ask_server(server: subprocess.Popen, port: int, load: Load) -> int:
    """Wait until the server is ready, and hold the conversations. Returns the replies' length."""
    model, deadline = None, time.monotonic() + TIMEOUT_SECONDS
    while model is None:
        if server.poll() is not None or time.monotonic() > deadline:
            raise ConnectionError("The server did not start.")
        time.sleep(0.01)
        with suppress(ConnectionError):
            model = request(port, "/v1/models")["data"][0]["id"]

    def converse(questions: list[str]) -> int:
        turns, options = [], {"model": model, "max_tokens": load.max_new_tokens, "temperature": 0}
        for question in questions:
            turns.append({"role": "user", "content": question})
            answer = request(port, "/v1/chat/completions", options | {"messages": turns})
            reply = answer["choices"][0]["message"]["content"]
            turns.append({"role": "assistant", "content": reply})
        return sum(len(turn["content"].strip()) for turn in turns[1::2])

    with ThreadPoolExecutor(load.clients) as pool:
        return sum(pool.map(converse, load.conversations))


def flush(folder: Path) -> float:
    """Put the files on disk. Returns the seconds that it took."""
    started = time.monotonic()
    for path in filter(Path.is_file, folder.rglob("*")):
        with path.open("rb") as file:
            os.fsync(file.fileno())
    return time.monotonic() - started


def reset(inputs: Inputs, job: Job, peer: Peer | None) -> None:
    """Remove the last side's output, tokens and lessons, and put the weights in the page cache."""
    for folder in (inputs.output, inputs.work / "cache/tokens", inputs.work / "cache/writing"):
        shutil.rmtree(folder, ignore_errors=True)
    inputs.output.mkdir()
    if job.starts_from and not peer:
        shutil.copytree(job.starts_from, inputs.output / "run")
    flush(inputs.output)
    weights = (peer and peer.weights) or (job.model and files_of(job.model))
    for path in filter(Path.is_file, [weights, *weights.rglob("*")] if weights else ()):
        with path.open("rb") as file:
            while file.read(2**24):
                pass


def run(inputs: Inputs, job: Job, command: list[object], peer: Peer | None = None) -> dict:
    """One fresh process: its `whole` time, its time `after_imports`, and its `work`."""
    reset(inputs, job, peer)
    load = peer.load if peer else job.load
    port, figures, log = free_port(), {}, inputs.work / "last.log"
    words = [str(word).replace(PORT, str(port)) for word in command]
    environment = os.environ | {"HF_HUB_OFFLINE": "1"}
    with log.open("w") as said:
        streams = {"stdin": subprocess.PIPE, "stdout": said, "stderr": said}
        started = time.monotonic()
        with subprocess.Popen(words, env=environment, text=True, **streams) as process:
            try:
                if load:
                    figures["work"] = ask_server(process, port, load)
                else:
                    # With a timeout, `communicate` would poll, and see the end up to 50 ms late.
                    process.communicate("" if peer else job.stdin)
                ended = time.monotonic()
            except OSError as error:
                raise SideError(f"{error}\n{log.read_text(errors='replace')[-2000:]}") from error
            finally:
                process.terminate()  # not SIGKILL, which would leave Ollama's runner behind
    printed = log.read_text(errors="replace")
    if not load and process.returncode != (2 if job.is_refused and not peer else 0):
        raise SideError(f"Status {process.returncode}\n{printed[-2000:]}")
    for line in printed.splitlines():
        if line.startswith('{"'):
            with suppress(ValueError):  # a reply may begin like JSON
                figures |= json.loads(line)
    flushing = flush(inputs.output)
    return {
        "whole": ended - started + flushing,
        "after_imports": figures.get("seconds", ended - figures.get("imported", started))
        + flushing,
        "work": figures.get("work", figures.get("tokens")),
    }


def warm_up(inputs: Inputs, case: str, job: Job, source: str) -> None:
    """One untimed run for each case and model, and again whenever tunesmith's source changes."""
    mark = inputs.work / "cache" / "warm" / f"{source}-{case}-{Path(job.model or '').name}"
    if not mark.exists():
        run(inputs, job, command_line(job))
        mark.parent.mkdir(parents=True, exist_ok=True)
        mark.touch()


def read_results(path: Path) -> dict[tuple[str, str], dict[str, dict[str, list[dict]]]]:
    """The runs by case and size, then by side, and then by setting."""
    results = defaultdict(lambda: defaultdict(lambda: defaultdict(list)))
    for one in map(json.loads, path.read_text().splitlines()):
        results[one["case"], one["size"]][one["side"]][one["setting"]].append(one)
    return results


def median(runs: list[dict], figure: str) -> float:
    return statistics.median(one[figure] for one in runs)


def fastest(settings: dict[str, list[dict]]) -> str:
    return min(settings, key=lambda setting: median(settings[setting], "after_imports"))


def take_turn(inputs: Inputs, case: str, size: str, turn: int, args: argparse.Namespace) -> None:
    """Run each side of a case once, unless the results already have `turn` runs of it."""
    keywords, done = getattr(CASES[case], size), read_results(args.results)[case, size]
    job = CASES[case].job(inputs, **keywords)
    sides = [(CLI, "", command_line(job), None)]
    for peer in job.peers:
        best = fastest(done[peer.name]) if done[peer.name] else peer.settings[0]
        for setting in peer.settings if args.search and turn == 1 else [best]:
            sides.append((peer.name, setting, [*peer.command, *setting.split()], peer))
    if job.command != "--help":
        sides.append((PYTHON, "", python_call(job), None))
    for side, setting, command, peer in sides if turn % 2 else reversed(sides):
        if len(done[side][setting]) >= turn:
            continue
        warm_up(inputs, case, job, args.source)
        record = {"case": case, "size": size, "side": side, "setting": setting}
        record |= run(inputs, job, command, peer)
        record |= {"input": keywords, "peer_precision": inputs.precision, "source": args.source}
        with args.results.open("a") as file:
            file.write(json.dumps(record) + "\n")
        print(f"{case}, {size}, {side} {setting}: {record['whole']:.2f} s", file=sys.stderr)


def table(path: Path) -> str:
    def work_of(runs: list[dict]) -> str:
        work = runs[0]["work"] if runs else None
        return "" if work is None else f"{round(work, 3):,}"

    rows = []
    for (case, size), sides in read_results(path).items():
        ours = {"whole": sides.pop(CLI, {}).get(""), "after_imports": sides.pop(PYTHON, {}).get("")}
        for name, settings in sides.items():
            setting = fastest(settings)
            theirs, cells, ratios = settings[setting], [], []
            for figure, runs in ours.items():
                if not runs:
                    cells += [""] * 3
                    continue
                own, other = median(runs, figure), median(theirs, figure)
                ratios.append(other / own)
                cells += [f"{own:.3g}", f"{other:.3g}", f"**{ratios[-1]:.3g}**"]
            given = ", ".join(f"{k} {Path(str(v)).name}" for k, v in theirs[0]["input"].items())
            labels = [
                case,
                f"{size}: {given}" * bool(given),
                name + f" `{setting}`" * bool(setting),
            ]
            work = " / ".join(filter(None, map(work_of, (ours["after_imports"], theirs))))
            count = min(len(runs) for runs in (*ours.values(), theirs) if runs)
            if ratios:
                rows.append((min(ratios), [*labels, *cells, work * ("/" in work), str(count)]))
    head = ["Case", "Input", "Peer or limit", "Command line, s", "Peer, s", "Ratio"]
    head += ["Python, s", "Peer, s", "Ratio", "Work: ours / peer's", "Runs"]
    cells = [head, ["---"] * len(head), *(row for _, row in sorted(rows))]
    return "\n".join(f"| {' | '.join(row)} |" for row in cells) + (
        "\n\nA ratio is the peer's median time over tunesmith's, so below 1 tunesmith is slower. "
        "Work is the tokens read or trained, the loss, or the characters of the replies."
    )


def source_digest() -> str:
    """Names the tunesmith that is measured, whose bytecode is now compiled, as pip would do."""
    package, digest = Path(tunesmith.__file__).parent, hashlib.sha256()
    compileall.compile_dir(package, quiet=1)
    for path in sorted(filter(Path.is_file, package.rglob("*"))):
        if path.suffix != ".pyc":
            digest.update(path.read_bytes())
    return digest.hexdigest()[:12]


def fastest_precision() -> str:
    """bf16 is the faster only on a CPU with instructions for it."""
    cpu = Path("/proc/cpuinfo")
    flags = cpu.read_text().split() if cpu.exists() else []
    return "bf16" if {"avx512_bf16", "amx_bf16", "bf16"} & set(flags) else "fp32"


def main() -> None:
    formatter = argparse.RawDescriptionHelpFormatter
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=formatter)
    parser.add_argument("data", type=Path, help="The folder of public datasets.")
    parser.add_argument("work", type=Path, help="A folder for inputs, outputs and the cache.")
    parser.add_argument("--cases", nargs="+", default=["*"], help=f"of: {', '.join(CASES)}")
    parser.add_argument("--sizes", nargs="+", choices=["small", "large"])
    parser.add_argument("--repeats", type=int, default=1, help="runs of each side, in all")
    parser.add_argument("--results", type=Path, help="default: WORK/results.jsonl")
    parser.add_argument("--search", action="store_true", help="try every setting of each peer")
    parser.add_argument("--peer-precision", choices=["fp32", "bf16"], default=fastest_precision())
    args = parser.parse_args()
    for pattern in args.cases:
        if not any(fnmatch(case, pattern) for case in CASES):
            parser.error(f"No case is named {pattern}. Choose from: {', '.join(CASES)}.")
    chosen = [
        (case, size)
        for size in args.sizes or ("small", "large")
        for case in CASES
        if any(fnmatch(case, p) for p in args.cases) and getattr(CASES[case], size) is not None
    ]

    threads = int(os.environ.get("OMP_NUM_THREADS") or os.cpu_count())
    inputs = Inputs(args.data.resolve(), args.work.resolve(), args.peer_precision, threads)
    inputs.work.mkdir(parents=True, exist_ok=True)
    args.results, args.source = args.results or inputs.work / "results.jsonl", source_digest()
    args.results.touch()
    earlier = [json.loads(line) for line in args.results.read_text().splitlines()]
    measured = {(one["source"], one["peer_precision"]) for one in earlier}
    if args.repeats and measured - {(args.source, inputs.precision)}:
        parser.error(f"{args.results} is of other code or another precision. Name new --results.")
    os.environ["TUNESMITH_CACHE"] = str(inputs.work / "cache")
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"  # TRL would report each trainer's use
    os.environ["PATH"] += os.pathsep + str(HERE.resolve().parent / ".runtimes/bin")

    failed = []
    try:
        for turn in range(1, args.repeats + 1):
            for case, size in chosen:
                try:
                    take_turn(inputs, case, size, turn, args)
                except FAILURES as error:
                    failed.append(f"{case} ({size})")
                    print(f"{failed[-1]} failed: {error}", file=sys.stderr)
    finally:
        print(table(args.results))
    if failed:
        sys.exit(f"Failed, and so missing or incomplete above: {', '.join(dict.fromkeys(failed))}")


if __name__ == "__main__":
    main()
