"""Input past each stated limit must be refused quickly, and below it cost grows linearly.

Each file is given to `tunesmith inspect` in a fresh process, under a cap of 2 GiB. Linux only.
"""

import argparse
import gzip
import io
import json
import os
import resource
import subprocess
import sys
import tempfile
import zipfile
from collections.abc import Iterable
from itertools import chain, repeat
from pathlib import Path

import openpyxl
import pyarrow as pa
import pyarrow.parquet
from processes import GIB

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
MIB = 2**20
SHEET = "xl/worksheets/sheet1.xml"
ROW = b'{"question": "a", "answer": "b"}\n'
CHAT = b"{% for m in messages %}{{ m.content }}{% endfor %}"
# Times the command apart from its imports, which take the same few seconds whatever the input.
TIMED = """import sys, time, tunesmith.api.inspect, tunesmith.cli
began = time.perf_counter()
status = tunesmith.cli.main(sys.argv[1:])
print("\\n", status, time.perf_counter() - began)"""


def mibs(unit: bytes, count: int) -> Iterable[bytes]:
    return repeat(unit * (MIB // len(unit)), count)


def gzipped(*parts: Iterable[bytes]) -> bytes:
    with gzip.GzipFile(mode="wb", fileobj=(packed := io.BytesIO()), compresslevel=6) as file:
        file.writelines(chain(*parts))
    return packed.getvalue()


def zipped(files: dict[str, Iterable[bytes]]) -> bytes:
    with zipfile.ZipFile(packed := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        for name, parts in files.items():
            with archive.open(name, "w", force_zip64=True) as file:
                file.writelines(parts)
    return packed.getvalue()


def workbook(rows: Iterable[list[str]]) -> bytes:
    book = openpyxl.Workbook()
    for row in chain([["question", "answer"]], rows):
        book.active.append(row)
    book.save(saved := io.BytesIO())
    return saved.getvalue()


def workbook_with(before: bytes, *parts: Iterable[bytes]) -> bytes:
    """A sound workbook, with more XML at one place in its sheet."""
    sound = zipfile.ZipFile(io.BytesIO(workbook([["a", "b"]])))
    start, _, end = sound.read(SHEET).partition(before)
    files = {name: [sound.read(name)] for name in sound.namelist()}
    return zipped(files | {SHEET: chain([start], *parts, [before, end])})


def in_a_row(*parts: Iterable[bytes]) -> bytes:
    return workbook_with(b"</sheetData>", [b"<row>"], *parts, [b"</row>"])


def parquet(answer: object) -> bytes:
    table = pa.table({"question": ["a"], "answer": [answer]})
    pyarrow.parquet.write_table(table, saved := io.BytesIO(), compression="zstd")
    return saved.getvalue()


def aliases() -> bytes:
    levels = [f"a{n + 1}: &a{n + 1} [{', '.join([f'*a{n}'] * 9)}]" for n in range(12)]
    return "\n".join(["a0: &a0 [x]", *levels]).encode()


PAST_A_LIMIT = {
    "long row.jsonl.gz": lambda: gzipped([ROW, b'{"text": "'], mibs(b"a", 1024)),
    "long row.json.gz": lambda: gzipped([b'[{"text": "'], mibs(b"a", 1024)),
    "many values.jsonl.gz": lambda: gzipped([b'{"text": ['], mibs(b"0.5,", 40), [b"1]}\n"]),
    "many values.json.gz": lambda: gzipped([b'[{"text": ['], mibs(b"0.5,", 40), [b"1]}]"]),
    "deep row.jsonl": lambda: b'{"text": ' + b"[" * 10**5 + b"]" * 10**5 + b"}",
    "long row.csv.gz": lambda: gzipped([b"question,answer\na,"], mibs(b"a", 1024)),
    "many cells.csv.gz": lambda: gzipped([b"question,answer\n"], mibs(b"a,", 40)),
    "many lines.csv.gz": lambda: gzipped([b'question,answer\na,"'], mibs(b"a\n", 1024)),
    "long.yaml.gz": lambda: gzipped(mibs(b"- a\n", 1024)),
    "many values.yaml": lambda: b"[" + b"a," * 10**7 + b"a]",
    "aliases.yaml": aliases,
    "long cell.xlsx": lambda: in_a_row(
        [b'<c t="inlineStr"><is><t>'], mibs(b"a", 200), [b"</t></is></c>"]
    ),
    "many cells.xlsx": lambda: in_a_row(mibs(b"<c><v>1</v></c>", 200)),
    "large.xlsx": lambda: in_a_row(mibs(b" ", 513)),
    "many merges.xlsx": lambda: workbook_with(
        b"</worksheet>", [b"<mergeCells>"], mibs(b'<mergeCell ref="A5:A6"/>', 200)
    ),
    "large merge.xlsx": lambda: workbook_with(
        b"</worksheet>", [b'<mergeCells><mergeCell ref="C2:XFD1048576"/></mergeCells>']
    ),
    "many values.parquet": lambda: parquet([0.5] * 10**7),
    "long row.parquet": lambda: parquet("a" * 200 * MIB),
    "large.parquet.gz": lambda: gzipped([b"PAR1\x15"], mibs(b"\0", 1024)),
    "many tags.html": lambda: b"<html>" + b"<p>a" * 10**7,
    "long.html.gz": lambda: gzipped([b"<html>"], mibs(b"a\n", 1024)),
    "large.docx": lambda: zipped({"word/document.xml": mibs(b"<w:p/>", 1024)}),
    "long config": lambda: b"# a\n" * 10**7,
    "aliases config": aliases,
    "long template": lambda: CHAT + b"a" * 10**7,
    "endless template": lambda: CHAT + b"{% for a in range(99999) %}" * 2 + b"{% endfor %}" * 2,
}


def pair(n: int) -> list[str]:
    return [f"What is {n} and {n + 1}?", f"That makes {2 * n + 1}, as near as I can tell."]


def chat(count: int) -> bytes:
    roles = ("user", "assistant")
    turns = [{"role": roles[n % 2], "content": pair(n // 2)[n % 2]} for n in range(count)]
    return json.dumps({"messages": turns}).encode()


def lines(count: int) -> bytes:
    rows = (dict(zip(("question", "answer"), pair(n), strict=True)) for n in range(count))
    return "\n".join(map(json.dumps, rows)).encode()


def table(count: int) -> bytes:
    return "\n".join(["question\tanswer", *("\t".join(pair(n)) for n in range(count))]).encode()


GROWING = {  # the smaller count, and the files for a count
    "turns of a chat": (2000, lambda n: {"a.jsonl": chat(n)}),
    "rows of JSONL": (10_000, lambda n: {"a.jsonl": lines(n)}),
    "rows of TSV": (10_000, lambda n: {"a.tsv": table(n)}),
    "rows of xlsx": (10_000, lambda n: {"a.xlsx": workbook(map(pair, range(n)))}),
    "files": (500, lambda n: {f"{k}.txt": " ".join(pair(k)).encode() for k in range(n)}),
}


def run(files: dict[str, bytes], *flags: str) -> tuple[str, float, str]:
    """The exit status, the seconds and the first message of inspecting a folder of these files."""

    def cap() -> None:
        resource.setrlimit(resource.RLIMIT_DATA, (2 * GIB, 2 * GIB))

    with tempfile.TemporaryDirectory() as work:
        (data := Path(work, "data")).mkdir()
        for name, content in files.items():
            (data / name).write_bytes(content)
        command = ["inspect", MODEL, data if len(files) > 1 else name, *flags]
        if name.endswith(("config", "template")):
            (data / "a.jsonl").write_bytes(ROW)
            flag = "--config" if name.endswith("config") else "--chat-template"
            command = ["plan" if flag == "--config" else "inspect", MODEL, "a.jsonl", flag, name]
        variables = os.environ | {"TUNESMITH_CACHE": work, "COLUMNS": "400"}
        done = subprocess.run(
            [sys.executable, "-c", TIMED, *command],
            capture_output=True,
            text=True,
            cwd=data,
            env=variables,
            preexec_fn=cap,
        )
    if done.returncode:
        sys.exit(done.stderr)
    status, seconds = done.stdout.split()[-2:]
    return status, float(seconds), " ".join(done.stderr.split())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="+", choices=["limits", "growth"])
    parser.add_argument("--only", default="", help="a part of the names to run")
    args = parser.parse_args()
    run({"a.jsonl": ROW})  # downloads the tokenizer
    os.environ["HF_HUB_OFFLINE"] = "1"
    print(f"One sound row: {run({'a.jsonl': ROW})[1]:.1f} s")
    for name, make in PAST_A_LIMIT.items():
        if "limits" in args.parts and args.only in name:
            status, seconds, message = run({name: make()})
            print(f"{name:<22} exit {status} {seconds:5.1f} s  {message[:170]}", flush=True)
    for name, (count, make) in GROWING.items():
        if "growth" in args.parts and args.only in name:
            flags = ("--max-length", "8192", "--limit", "1")
            small, large = (run(make(n), *flags)[1] for n in (count, 10 * count))
            print(f"{count:,} {name}: {small:.1f} s; ten times as many: {large:.1f} s", flush=True)


if __name__ == "__main__":
    main()
