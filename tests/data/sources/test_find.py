import json
import re
import socket
import threading
from hashlib import sha1
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import datasets
import pandas as pd
import pytest

import tunesmith
from tests import tiny
from tests.data.rows import turn
from tunesmith.config import DataOptions, Settings
from tunesmith.data.sources import named
from tunesmith.data.sources.find import find_run_sources, find_sources
from tunesmith.errors import DataError

ROWS = tiny.questions(6)


@pytest.fixture
def seen(llama):
    def inspect(data, **options):
        found = tunesmith.inspect(llama, data, limit=0, chat_template="builtin", **options)
        return [example.ids for example in found.examples]

    return inspect


def fill(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        if isinstance(content, list):
            tiny.write_rows(folder / name, content)
        else:
            (folder / name).write_bytes(content)
    return folder


def test_a_missing_file_suggests_its_neighbour(tmp_path):
    (tmp_path / "data.jsonl").touch()
    with pytest.raises(DataError, match=r"no such file.\nDid you mean 'data.jsonl'"):
        find_sources(tmp_path / "dtaa.jsonl")


def test_a_folder_a_pattern_and_a_list_give_the_same_rows(seen, tmp_path):
    files = {"a.jsonl": ROWS[:2], "b/c.json": ROWS[2:4], "d [1].jsonl": ROWS[4:]}
    litter = {"README.md": b"About", ".git/x.jsonl": ROWS, "logo.png": b"\x89PNG\0"}
    folder = fill(tmp_path / "data", files | litter)
    for data in (folder, f"{folder}/**/*.json*", [folder / name for name in files]):
        assert seen(data) == seen(ROWS)
    assert seen(folder.glob("a.*")) == seen(ROWS[:2])
    with pytest.raises(DataError, match="no file matches"):
        seen(f"{folder}/*.csv")


def test_a_folder_of_documents_passes_over_settings_but_not_over_a_table(seen, tmp_path, told):
    files = {"README.md": b"About", "empty.txt": b"", "notes.txt": b"x = 1\n"}
    settings = {"settings.json": b'{"name": "x"}', "chart.yaml": b"{{ a }}: [\n"}
    folder = fill(tmp_path / "documents", files | settings)
    assert seen(folder) == seen([{"text": "About"}, {"text": "x = 1\n"}])
    assert "settings.json" in told.text
    assert "chart.yaml" in told.text
    with pytest.raises(DataError, match="--prompt-column Frage"):
        seen(fill(folder, {"faq.csv": b"Frage,Antwort\nWer?,Ich\n"}))


def test_a_dataset_s_folder_does_not_leak_its_test_rows(seen, train, tmp_path):
    folder = fill(tmp_path / "set", {"data/train-0.jsonl": ROWS[:4], "data/test-0.jsonl": ROWS[4:]})
    assert (seen(folder), seen(folder, split="test")) == (seen(ROWS[:4]), seen(ROWS[4:]))
    run = train(rows=folder, eval_split="test")
    assert run.summary.eval_loss_after == pytest.approx(run.evaluate(ROWS[4:]).loss, rel=1e-4)


@pytest.mark.parametrize(
    ("names", "kept"),
    [
        (["train.txt", "test.txt"], 1),
        (["training.jsonl", "val.jsonl", "eval.jsonl"], 1),
        (["train/0.jsonl", "train/1.jsonl", "dev/0.jsonl"], 2),
        (["billing.jsonl", "dev_tools.jsonl", "train_tickets.jsonl"], 3),
    ],
)
def test_only_a_file_that_mirrors_one_for_training_is_held_out(tmp_path, names, kept):
    folder = fill(tmp_path / "set", dict.fromkeys(names, ROWS))
    assert [s.name for s in find_sources(folder)] == [str(folder / name) for name in names[:kept]]
    with pytest.raises(DataError, match="no file of the split 'extra'"):
        find_sources(folder, DataOptions.parse({"split": "extra"}))


def test_broken_json_in_a_folder_is_not_read_in_part(seen, tmp_path):
    broken = json.dumps(ROWS).replace('", "answer": "7', '" "answer": "7').encode()
    with pytest.raises(DataError, match="not valid JSON"):
        seen(fill(tmp_path / "set", {"data.json": broken}))


def test_a_function_that_changes_nothing_changes_no_token(seen, tmp_path):
    answers = ["12:30", "010", "4.50", "no", "7"]
    (path := tmp_path / "x.yaml").write_text(
        "".join(f"- {{user: Q, assistant: {a}}}\n" for a in answers)
    )
    assert seen(path, map_record=lambda row: row) == seen(
        [{"user": "Q", "assistant": a} for a in answers]
    )


def calling(key):
    tool = {"name": key, "parameters": {"properties": {key: {"type": "string"}}}}
    call = {"name": key, "arguments": {key: "x"}}
    return {
        "messages": [turn("user", "Q"), turn("assistant", "", tool_calls=[call])],
        "tools": [tool],
    }


def through_parquet(rows, folder):
    pd.DataFrame(rows).to_parquet(folder / "rows.parquet")
    return pd.read_parquet(folder / "rows.parquet")


def on_disk(rows, folder):
    whole = datasets.Dataset.from_list(rows)
    datasets.DatasetDict(train=whole, test=whole.select([0])).save_to_disk(folder / "saved")
    return folder / "saved"


HOLDERS = {
    "iterator": lambda rows, _: iter(rows),
    "frame": lambda rows, _: pd.DataFrame(rows),
    "frame from Parquet": through_parquet,
    "dataset": lambda rows, _: datasets.Dataset.from_list(rows[::-1]).select(
        range(len(rows))[::-1]
    ),
    "dataset as a list": lambda rows, _: list(datasets.Dataset.from_list(rows)),
    "splits": lambda rows, _: datasets.DatasetDict(train=datasets.Dataset.from_list(rows)),
    "stream": lambda rows, _: datasets.Dataset.from_list(rows).to_iterable_dataset(),
    "saved dataset": on_disk,
}


@pytest.mark.parametrize("rows", [ROWS, [calling("a"), calling("b")]], ids=["pairs", "tools"])
@pytest.mark.parametrize("holder", HOLDERS)
def test_a_row_is_the_same_in_any_object_and_beside_any_other(seen, tmp_path, holder, rows):
    assert seen(HOLDERS[holder](rows, tmp_path)) == [seen([row])[0] for row in rows]


def test_a_frame_s_missing_value_is_reported_and_any_unused_field_is_harmless(llama):
    frame = pd.DataFrame({"question": ["Q", "R"], "answer": [4, None]}).convert_dtypes()
    frame["meta"] = [threading.Lock(), pd.Timestamp(0)]
    found = tunesmith.inspect(llama, frame)
    assert "\n4<|im_end|>" in "".join(found.examples[0].pieces)
    assert [(one.row, one.reason) for one in found.skipped] == [(2, "the answer is empty")]


def test_a_function_maps_each_record_and_a_change_to_it_is_seen(seen, llama, tmp_path):
    rows = [
        {"q": row["question"], "a": row["answer"], "score": n / 2} for n, row in enumerate(ROWS)
    ]
    path = tiny.write_rows(tmp_path / "odd.jsonl", rows)

    def above(least):
        return lambda r: {"question": r["q"], "answer": r["a"]} if r["score"] > least else None

    assert seen(path, map_record=above(1)) == seen(ROWS[3:])
    assert seen(path, map_record=above(2)) == seen(ROWS[5:])
    found = tunesmith.inspect(llama, path, map_record=above(0))
    assert (found.read, found.skipped[0].reason) == (6, "map_record left it out")
    with pytest.raises(DataError, match=r"odd.jsonl, row 1: map_record raised KeyError"):
        seen(path, map_record=lambda record: record["missing"])


CARD = """---
configs:
- config_name: ferry
  data_files: [{split: train, path: a.jsonl}, {split: test, path: b.jsonl}]
- config_name: river
  data_files: [{split: train, path: b.jsonl}]
---
"""


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """A Hub on loopback with one dataset. It gives the paths that were asked for."""
    folder = fill(tmp_path / "hub", {"a.jsonl": ROWS[:4], "b.jsonl": ROWS[4:]})
    (folder / "README.md").write_text(CARD)
    commit, asked = "1" * 40, []
    listing = [
        {"type": "file", "path": path.name, "size": path.stat().st_size, "oid": path.name}
        for path in folder.iterdir()
    ]

    def loopback_only(host, *args, look_up=socket.getaddrinfo, **options):
        assert host == "127.0.0.1"
        return look_up(host, *args, **options)

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            path = self.path.partition("?")[0]
            asked.append(path)
            file, body = folder / path.rpartition("/")[2], None
            if "/resolve/" in path:
                body = file.read_bytes() if "ferries/faq" in path and file.is_file() else None
            elif path.startswith("/api/datasets/ferries/faq"):
                about = {"id": "ferries/faq", "sha": commit}
                body = json.dumps(
                    listing if re.search("/(tree|paths-info)/", path) else about
                ).encode()
            self.send_response(404 if body is None else 200)
            missing = "EntryNotFound" if "ferries/faq" in path else "RepoNotFound"
            headers = (
                {"X-Error-Code": missing} if body is None else {"ETag": sha1(body).hexdigest()}
            )
            headers |= {"X-Repo-Commit": commit, "Content-Length": len(body or b"")}
            for name, value in headers.items():
                self.send_header(name, str(value))
            self.end_headers()
            self.wfile.write(b"" if self.command == "HEAD" else body or b"")

        do_HEAD = do_POST = do_GET  # noqa: N815

        def log_message(self, *args):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}"
        for name, value in {
            "datasets.config.HF_ENDPOINT": url,
            "datasets.config.S3_DATASETS_BUCKET_PREFIX": f"{url}/counter",
            "datasets.config.HF_DATASETS_CACHE": tmp_path / "datasets",
            "datasets.config.DOWNLOADED_DATASETS_PATH": tmp_path / "downloads",
            "datasets.config.USE_PARQUET_EXPORT": False,  # which is on another host
            "datasets.config.HUB_DATASETS_URL": url
            + "/datasets/{repo_id}/resolve/{revision}/{path}",
            "huggingface_hub.constants.ENDPOINT": url,
            "huggingface_hub.constants.HUGGINGFACE_CO_URL_TEMPLATE": url
            + "/{repo_id}/resolve/{revision}/{filename}",
            "socket.getaddrinfo": loopback_only,
            "huggingface_hub.constants.HF_HUB_CACHE": str(tmp_path / "cache"),
        }.items():
            monkeypatch.setattr(name, value)
        yield asked
        server.shutdown()


def test_a_hub_dataset_is_read_by_id_subset_and_split_and_nothing_counts_it(seen, hub):
    assert seen("ferries/faq", subset="ferry") == seen(ROWS[:4])
    assert seen("hf://datasets/ferries/faq", subset="ferry", split="test") == seen(ROWS[4:])
    assert seen("ferries/faq", subset="ferry", split="train[:2]") == seen(ROWS[:2])
    for name, options, message in [
        ("ferries/faq", {}, r"ferry.*river.*\nName one with --subset"),
        ("ferries/faq", {"subset": "ferry", "split": "tset"}, "Did you mean 'test'"),
        ("ferries/fqa", {}, "no such file here, and no dataset"),
    ]:
        with pytest.raises(DataError, match=message):
            seen(name, **options)
    assert not [path for path in hub if path.startswith("/counter")]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    "name", ["data/faq", "clients/fqa", "cleints/faq", "ferries/faq.jsonl", "~faq", "a/b/c", "faq"]
)
def test_a_mistyped_path_is_not_sent_to_the_hub(seen, hub, tmp_path, monkeypatch, name, stream):
    monkeypatch.chdir(fill(tmp_path / "work", {"clients/faq/a.jsonl": ROWS}))
    with pytest.raises(DataError, match=r"(?i)no such file(\.| or directory)"):
        find_run_sources(name, None, Settings.parse({"stream": stream}))
    assert not hub


def test_a_hub_dataset_names_no_local_file_and_its_unused_split(hub, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (source,), held_out, _ = find_run_sources(
        "ferries/faq", None, Settings.parse({"subset": "ferry"})
    )
    assert not source.folder.allows(tmp_path / "photo.png")
    assert source.folder.allows(tmp_path / "cache/datasets--ferries--faq/blobs/0")
    assert not held_out
    assert "'test' is not used. To measure on it, add --eval-split test" in source.notices[0]


def test_an_example_is_found_in_the_package_unless_there_is_one_here(seen, tmp_path, monkeypatch):
    monkeypatch.setattr(named, "EXAMPLES", fill(tmp_path / "package", {"ferry.jsonl": ROWS[:2]}))
    monkeypatch.chdir(tmp_path)
    assert seen("examples/ferry.jsonl") == seen(ROWS[:2])
    fill(tmp_path, {"examples/ferry.jsonl": ROWS[2:]})
    assert seen("examples/ferry.jsonl") == seen(ROWS[2:])
