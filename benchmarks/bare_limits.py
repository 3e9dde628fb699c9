"""The least that a command with no peer could do. Prints its figures as JSON.

python benchmarks/bare_limits.py tokenise TOKENIZER.json CHATS.jsonl [OUTPUT]
python benchmarks/bare_limits.py rewrite CONFIG.yaml OUTPUT

Each job imports only what it needs, and `seconds` is the time after those imports.
"""

import json
import sys
import time
from array import array
from pathlib import Path


def tokenise(tokenizer_file: str, data: str, output: str | None = None) -> dict:
    """The text of each chat, on all cores, with no template, loss mask or check."""
    from tokenizers import Tokenizer

    started = time.monotonic()
    tokenizer, ids = Tokenizer.from_file(tokenizer_file), array("I")
    rows = map(json.loads, Path(data).read_text("utf-8").splitlines())
    texts = ["\n".join(turn["content"] for turn in row["messages"]) for row in rows]
    for encoded in tokenizer.encode_batch_fast(texts):
        ids.extend(encoded.ids)
    if output:
        Path(output).write_bytes(ids)
    return {"seconds": time.monotonic() - started, "work": len(ids)}


def rewrite(config: str, output: str) -> dict:
    import yaml

    started = time.monotonic()
    Path(output).write_text(yaml.safe_dump(yaml.safe_load(Path(config).read_text())))
    return {"seconds": time.monotonic() - started}


if __name__ == "__main__":
    job, *arguments = sys.argv[1:]
    print(json.dumps({"tokenise": tokenise, "rewrite": rewrite}[job](*arguments)))
