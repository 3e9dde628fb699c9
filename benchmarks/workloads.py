"""The benchmarks' rows, as prompt and completion messages, which both trainers read."""

import json
from pathlib import Path


def read_chats(path: Path) -> list[dict]:
    with path.open(encoding="utf-8") as lines:
        chats = [_messages(json.loads(line)) for line in lines if line.strip()]
    return [{"prompt": messages[:-1], "completion": messages[-1:]} for messages in chats]


def read_documents(path: Path, model: str, length: int, count: int) -> list[dict]:
    """Each is a few tokens short of `length`, so that none is cut."""
    from transformers import PreTrainedTokenizerFast

    tokenizer, size = PreTrainedTokenizerFast.from_pretrained(model), length - 4
    ids = tokenizer.backend_tokenizer.encode(path.read_text()[: 8 * length * count]).ids
    return [{"text": tokenizer.decode(ids[n * size :][:size])} for n in range(count)]


def write_jsonl(path: Path, rows: list[dict]) -> Path:
    path.write_text("".join(json.dumps(row) + "\n" for row in rows), encoding="utf-8")
    return path


def _messages(row: dict) -> list[dict]:
    if "instances" in row:  # self-instruct
        instance = row["instances"][0]
        prompt = "\n\n".join(filter(None, [row["instruction"], instance["input"]]))
        turns = [("user", prompt), ("assistant", instance["output"])]
    elif "tools" in row:  # the tool list goes into the system turn, and the call is the answer
        system, user, answer = row["messages"]
        turns = [
            ("system", f"{system['content']}\n\nTools: {json.dumps(row['tools'])}"),
            ("user", user["content"]),
            ("assistant", json.dumps(answer["tool_calls"][0]["function"])),
        ]
    elif "question" in row:
        turns = [("user", row["question"]), ("assistant", row["answer"])]
    else:
        return row["messages"]
    return [{"role": role, "content": content} for role, content in turns]
