# ruff: noqa: RUF001
import codecs
import gzip
import json

import pytest

from tests.data.rows import meaning, read
from tunesmith.data.readers import files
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
    "cp1253": "Καλημέρα κόσμε",
    "shift_jis": "こんにちは世界",
    "gbk": "你好，世界",
    "euc_kr": "안녕하세요",
}


def texts(*arguments, **options):
    return [meaning(record.value) for record in read(*arguments, **options)]


@pytest.mark.parametrize("name", FORMS)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32", "cp1252"])
def test_the_usual_encodings_need_no_option(tmp_path, name, encoding):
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


def test_the_notice_of_windows_1252_shows_what_it_gives(tmp_path):
    read(tmp_path, "He said Привет to me".encode("cp1251"), "x.txt", notices := [])
    assert "Windows-1252, which gives 'Ïðèâåò'" in notices[0]
    read(tmp_path, "café".encode("cp1252"), "x.txt", notices := [], encoding="cp1252")
    assert not notices


@pytest.mark.parametrize("line", [1, 2, 3])
def test_one_bad_byte_does_not_turn_utf8_into_windows_1252(tmp_path, line):
    lines = ["café\n".encode()] * 3
    lines[line - 1] = b"caf\xe9\n"
    with pytest.raises(DataError, match=f"line {line}: bytes that are not valid UTF-8"):
        read(tmp_path, b"".join(lines), "x.txt")


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252"])
def test_the_first_accent_may_stand_anywhere(tmp_path, monkeypatch, encoding):
    monkeypatch.setattr(files, "_BLOCK", 16)
    for place in range(40):
        text = "x" * place + "é, " * 20
        assert texts(tmp_path, gzip.compress(text.encode(encoding)), "x.txt.gz") == [text]


def test_utf16_with_no_mark_is_read_as_the_refusal_says(tmp_path):
    content = "Où est-il?".encode("utf-16-le")
    for options in ({}, {"encoding": "utf-16"}):
        with pytest.raises(DataError, match="--encoding utf-16-le"):
            read(tmp_path, content, "x.txt", **options)
    assert texts(tmp_path, content, "x.txt", encoding="utf-16-le") == ["Où est-il?"]


def test_a_byte_order_mark_outweighs_the_option_so_that_files_can_be_mixed(tmp_path):
    content = codecs.BOM_UTF8 + "Привет".encode()
    assert texts(tmp_path, content, "x.txt", encoding="cp1251") == ["Привет"]


def test_utf8_is_not_garbled_by_the_encoding_that_another_file_needs(tmp_path):
    text, notices = "Паром у причала", []
    for encoding in ("cp1251", "utf-8"):
        (record,) = read(tmp_path, text.encode(encoding), "a.txt", notices, encoding="cp1251")
        assert record.value == {"text": text}
    assert ["valid UTF-8, which gives 'П" in str(notice) for notice in notices] == [True]
