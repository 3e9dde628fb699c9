# ruff: noqa: RUF001
import codecs
import gzip
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.data.rows import meaning, read
from tunesmith.config import DataOptions
from tunesmith.data.formats.rows import RowFormats
from tunesmith.data.readers import files
from tunesmith.data.sources.find import find_sources
from tunesmith.errors import DataError

FORMS = {
    "x.jsonl": lambda text: json.dumps({"text": text}, ensure_ascii=False) + "\n",
    "x.json": lambda text: json.dumps([{"text": text}], ensure_ascii=False, indent=1),
    "x.csv": lambda text: f'text\n"{text}"\n',
    "x.yaml": lambda text: f"- text: {text}\n",
    "x.html": lambda text: f"<p>{text}</p>",
    "x.txt": str,
}
WESTERN = ["£5", "€", "JOSÉ’s café", "½ × ¾", "ÉTÉ À PARÍS", "São João não", "Þetta er í það", "À"]
OTHERS = {
    "cp1251": "Привет, как дела? Всё хорошо.",
    "cp1250": "Zażółć gęślą jaźń",
    "cp1252": "JOSÉ’s café",
    "cp1254": "Ağaç nerede?",
    "cp437": "Größe ░",
    "mac_roman": "São João",
    "cp1253": "Καλημέρα κόσμε",
    "shift_jis": "こんにちは世界",
    "gbk": "你好，世界",
    "euc_kr": "안녕하세요",
}


def texts(*arguments, **options):
    return [meaning(record.value) for record in read(*arguments, **options)]


@pytest.mark.parametrize("name", FORMS)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_utf8_and_what_has_a_byte_order_mark_need_no_option(tmp_path, name, encoding):
    for text in WESTERN:
        assert texts(tmp_path, FORMS[name](text).encode(encoding), name) == [text]


@pytest.mark.parametrize("name", FORMS)
@pytest.mark.parametrize("encoding", OTHERS)
def test_another_encoding_is_refused_until_it_is_named(tmp_path, name, encoding):
    content, notices = FORMS[name](OTHERS[encoding]).encode(encoding), []
    with pytest.raises(DataError, match=rf"{name}, line \d: .*not valid UTF-8.*\n.*--encoding"):
        read(tmp_path, content, name)
    assert texts(tmp_path, content, name, notices, encoding=encoding) == [OTHERS[encoding]]
    assert not notices


@pytest.mark.parametrize("encoding", ["utf-32", "utf-32-be", "utf-7", "iso2022_jp", "utf-8-sig"])
def test_any_of_python_s_codecs_can_be_named(tmp_path, encoding):
    assert texts(tmp_path, "世界".encode(encoding), "x.txt", encoding=encoding) == ["世界"]


def test_a_folder_does_not_lose_a_document_in_another_encoding(tmp_path):
    (tmp_path / "a.txt").write_text("The ferry")
    (tmp_path / "b.txt").write_bytes("Le café".encode("cp1252"))

    def found(**options):
        chosen = DataOptions.parse(options)
        sources, hints = find_sources(tmp_path, chosen), RowFormats(chosen).hints
        return [record.value["text"] for source in sources for record in source.read(hints)]

    with pytest.raises(DataError, match=r"b\.txt, line 1: .*\n.*--encoding cp1252"):
        found()
    assert found(encoding="cp1252") == ["The ferry", "Le café"]


def test_utf32_is_not_taken_for_utf16(tmp_path):
    assert texts(tmp_path, "Où?".encode("utf-32"), "x.txt") == ["Où?"]


@pytest.mark.parametrize("block", [16, 2**16])
@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize(
    ("encoding", "bad", "options"),
    [
        ("utf-8", b"\xe9", {}),
        ("utf-16", b"\0\xdc", {}),
        ("cp1252", b"\x81", {"encoding": "cp1252"}),
    ],
)
def test_a_bad_byte_is_named_with_its_line(
    tmp_path, monkeypatch, block, line_end, encoding, bad, options
):
    monkeypatch.setattr(files, "_BLOCK", block)
    for line in (1, 2, 30):
        content = (f"un café{line_end}" * (line - 1) + "caf").encode(encoding) + bad + b"  "
        with pytest.raises(DataError, match=f"line {line}: .* not valid {encoding.upper()}"):
            read(tmp_path, content, "x.txt", **options)


@given(st.text(st.sampled_from("aé世😀\r\n\u2028")), st.sampled_from(["utf-8", "utf-16"]))
def test_text_is_what_python_reads_wherever_the_blocks_end(tmp_path_factory, text, encoding):
    (path := tmp_path_factory.mktemp("text") / "x.gz").write_bytes(
        gzip.compress(text.encode(encoding))
    )
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(files, "_BLOCK", 3)
        with (
            files.File(str(path)).text() as ours,
            gzip.open(path, "rt", encoding=encoding) as stock,
        ):
            assert list(ours) == list(stock)


def test_utf16_with_no_mark_is_read_as_the_refusal_says(tmp_path):
    content = "Où est-il?".encode("utf-16-le")
    for options in ({}, {"encoding": "utf-16"}):
        with pytest.raises(DataError, match=r"--encoding .*utf-16-le"):
            read(tmp_path, content, "x.txt", **options)
    assert texts(tmp_path, content, "x.txt", encoding="utf-16-le") == ["Où est-il?"]


def test_a_byte_order_mark_outweighs_the_option_so_that_files_can_be_mixed(tmp_path):
    content = codecs.BOM_UTF8 + "Привет".encode()
    assert texts(tmp_path, content, "x.txt", encoding="cp1251") == ["Привет"]


def test_the_named_encoding_holds_even_if_the_bytes_are_valid_utf8(tmp_path):
    content = "РЁ".encode("cp1251")
    assert content.decode() == "Ш"
    assert texts(tmp_path, content, "x.txt", encoding="cp1251") == ["РЁ"]
