"""A codebase in one text file trains as its folder does."""

import inspect
import json
import textwrap

import pytest

import tunesmith
from tunesmith.data.code import dumps
from tunesmith.data.formats.content import Code
from tunesmith.data.readers import records
from tunesmith.data.readers.files import File
from tunesmith.errors import DataError

FILES = {
    "src/sea/tide.py": 'def height(hour):\n    """In metres."""\n\n    return 2 * hour\n',
    "src/main.js": "export const berth = 7;\n",
    "README.md": "---\ntitle: Ferry\n---\n\nRun it:\n\n```sh\nferry\n```\n",
    "Makefile": "all:\n\techo done\n",
    "pyproject.toml": '[project]\nname = "ferry"\n',
    "node_modules/x/index.js": "module.exports = 1;\n",
    "package-lock.json": "{}\n",
    "src/copy.js": "export const berth = 7;\n",
    "src/empty.py": "",
}
PREFACE = "This file is a merged representation of the entire codebase.\n\n"
LONG, SHORT, WIDE = "=" * 64, "=" * 16, "=" * 48
# What comes first, each file from its path, its text and its trimmed text, and what comes last.
TOOLS = {
    "repomix": (
        f"{PREFACE}<files>\nThis section contains the contents of the repository's files.\n\n",
        '<file path="{0}">\n{2}\n</file>\n\n',
        "</files>\n\n<git_logs>\nMend the tide\n</git_logs>\n",
    ),
    "repomix in Markdown": (f"{PREFACE}# Files\n\n", "## File: {0}\n````py\n{2}\n````\n\n", ""),
    "repomix in plain text": (
        f"{PREFACE}{LONG}\nFiles\n{LONG}\n\n",
        f"{SHORT}\nFile: {{0}}\n{SHORT}\n{{2}}\n\n",
        f"\n\n{LONG}\nEnd of Codebase\n{LONG}\n",
    ),
    "gitingest": (
        "Directory structure:\n└── ferry/\n\n",
        f"{WIDE}\nFILE: {{0}}\n{WIDE}\n{{1}}\n\n\n",
        "",
    ),
    "files-to-prompt": ("", "ferry/{0}\n---\n{1}\n\n---\n", ""),
    "files-to-prompt in XML": (
        "<documents>\n",
        '<document index="1">\n<source>/home/me/ferry/{0}</source>\n<document_content>\n{1}\n'
        "</document_content>\n</document>\n",
        "</documents>\n",
    ),
    "files-to-prompt in Markdown": ("", "./{0}\n````python\n{1}\n````\n", ""),
    "tail": ("", "==> ./{0} <==\n{1}\n", ""),
    "more": ("", "::::::::::::::\n{0}\n::::::::::::::\n{1}", ""),
    "echo and cat": ("", "// File: {0}\n{1}\n", ""),
    "echo and cat, with rules": ("", "----- {0} -----\n{1}", ""),
}


def examples(model, data, **options):
    found = tunesmith.inspect(model, data, limit=0, **options)
    return [(example.ids, example.trained) for example in found.examples]


@pytest.fixture(scope="module")
def of_the_folder(llama, tmp_path_factory):
    root = tmp_path_factory.mktemp("ferry")
    for name, text in FILES.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(text.encode())
    found = examples(llama, root)
    assert len(found) == 5
    return found


def dumped(tool, path, files=FILES):
    first, each, last = TOOLS[tool]
    text = "".join(each.format(name, text, text.strip()) for name, text in files.items())
    path.write_text(first + text + last, encoding="utf-8")
    return path


@pytest.mark.parametrize("tool", TOOLS)
def test_each_tool_s_dump_gives_the_tokens_of_its_folder(llama, of_the_folder, tmp_path, tool):
    assert examples(llama, dumped(tool, tmp_path / "all.txt")) == of_the_folder


def test_a_dump_is_found_in_a_folder_and_no_code_keeps_it_as_text(llama, of_the_folder, tmp_path):
    path = dumped("tail", tmp_path / "all.txt")
    assert examples(llama, tmp_path) == of_the_folder
    assert examples(llama, path, code=False) == examples(llama, [{"text": path.read_text()}])


def test_a_dump_past_its_limit_trains_as_the_remedy_says(llama, tmp_path, monkeypatch):
    path = dumped("tail", tmp_path / "all.txt", FILES | {"not_cached.py": "x = 1\n"})
    as_text = examples(llama, [{"text": path.read_text()}])
    monkeypatch.setattr(records, "MAX_CHARACTERS", 100)
    with pytest.raises(DataError, match=r"(?s)limit for a codebase in one file.*add --no-code"):
        examples(llama, path)
    assert examples(llama, path, code=False) == as_text


@pytest.mark.parametrize("mark", [": ", "  "])
def test_line_numbers_are_not_trained(tmp_path, mark):
    files = {"a.py": f" 1{mark}if x:\n 2{mark}    y = 1\n", "b.py": f"1{mark}z = 2\n"}
    found = dumps.read(File(str(dumped("files-to-prompt", tmp_path / "all.txt", files))))
    assert [r.value for r in found] == [
        Code("a.py", "if x:\n    y = 1\n"),
        Code("b.py", "z = 2\n"),
    ]


def test_code_that_cat_joined_with_no_paths_is_code_too(tmp_path):
    text = "".join(map(inspect.getsource, (textwrap, json.decoder, json.encoder)))
    (path := tmp_path / "all.txt").write_text(text, encoding="utf-8")
    assert dumps.is_a_dump(str(path), None)
    assert [record.value for record in dumps.read(File(str(path)))] == [Code("all.txt", text)]


@pytest.mark.parametrize(
    "text",
    [
        "==> monday.txt <==\nIt sailed.\n\n==> tuesday.txt <==\nIt stayed.\n",
        "## File: a.py\n```py\nx = 1\n```\nThat sets x.\n\n## File: b.py\n```py\ny = 2\n```\n",
        "This chapter builds a timetable, in two files.\n\n# a.py\nx = 1\n\n# b.py\ny = 2\n",
        f"{'The tide turns twice a day, and the ferry waits for it. ' * 3}\ndef f(x):\n  return x\n"
        * 20,
        "The function f(x) = 2x doubles x.\n" * 40,
        '{"text": "def f(x):\\n    return g(x)"}\n' * 40,
        "Ferry\n---\nIt sails.\n\n---\nTide\n---\nIt turns.\n",
    ],
)
def test_other_text_is_not_taken_for_a_codebase(tmp_path, text):
    (path := tmp_path / "notes.txt").write_text(text)
    assert not dumps.is_a_dump(str(path), None)
