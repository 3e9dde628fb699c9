"""A folder's litter is not data, and whatever is left out is named."""

import zipfile
from pathlib import Path

import pytest

import tunesmith
from tests import tiny
from tests.data.remedies import trained
from tunesmith.errors import DataError, shell_word


@pytest.fixture
def folder(tmp_path):
    (folder := tmp_path / "notes").mkdir()
    (folder / "ferry.txt").write_text("It leaves at six.")
    return folder


@pytest.mark.parametrize(
    "name",
    [
        "train.log",
        "nohup.out",
        "ferry.txt~",
        "ferry.txt.bak",
        "ferry - Copy.txt",
        "~$ferry.docx",
        "desktop.ini",
        "old/ferry.txt",
        "wandb/output.txt",
        ".hidden.txt",
    ],
)
def test_litter_is_left_out_and_named(llama, folder, told, name):
    clean = trained(tunesmith.inspect(llama, folder))
    (folder / name).parent.mkdir(exist_ok=True)
    (folder / name).write_text("It leaves at five.")
    assert trained(tunesmith.inspect(llama, folder)) == clean
    assert name.partition("/")[0] in told.text


def test_our_own_page_and_run_are_not_data(llama, train, folder, told):
    clean = trained(tunesmith.inspect(llama, folder, html=folder / "page.html"))
    train("notes/run", max_steps=1)
    assert trained(tunesmith.inspect(llama, folder)) == clean
    assert "tunesmith's own: page.html, run/" in told.text


def test_a_folder_of_nothing_but_logs_means_them(llama, tmp_path):
    (tmp_path / "server.log").write_text("It started.")
    assert tunesmith.inspect(llama, tmp_path).used == 1


@pytest.mark.parametrize("target", ["other", "other/rows.jsonl"])
@pytest.mark.parametrize("pattern", ["", "/**/*.*"])
def test_a_link_out_of_the_folder_needs_a_root(llama, folder, tmp_path, target, pattern):
    (other := tmp_path / "other").mkdir()
    rows = tiny.write_rows(other / "rows.jsonl", tiny.questions(2))
    tiny.link(link := folder / Path(target).name, tmp_path / target)
    with pytest.raises(DataError, match=r"is a link that leads out") as refusal:
        tunesmith.inspect(llama, f"{folder}{pattern}")
    assert refusal.value.remedy.endswith(f"--data-root {shell_word(str(other))}")
    assert tunesmith.inspect(llama, f"{folder}{pattern}", data_root=other).used == 3
    assert tunesmith.inspect(llama, link).used == tunesmith.inspect(llama, rows).used == 2


def test_links_in_a_circle_read_each_file_once(llama, folder, tmp_path):
    (folder / "inner").mkdir()
    (folder / "inner/tide.txt").write_text("It turns at noon.")
    tiny.link(folder / "again", folder / "inner")
    tiny.link(folder / "inner/up", folder)
    assert tunesmith.inspect(llama, folder).used == 2


@pytest.mark.parametrize("blobs", ["datasets--sea--faq/blobs", "blobs/ab"])
def test_the_links_of_the_hub_s_cache_are_followed_to_its_own_files(llama, tmp_path, blobs):
    snapshot, blob = tmp_path / "hub/datasets--sea--faq/snapshots/1", tmp_path / "hub" / blobs / "0"
    for folder in (snapshot / "data", blob.parent):
        folder.mkdir(parents=True)
    tiny.link(snapshot / "data/train.jsonl", tiny.write_rows(blob, tiny.questions(2)))
    assert [tunesmith.inspect(llama, data).used for data in (snapshot, snapshot / "data")] == [2, 2]
    tiny.link(snapshot / "more.jsonl", tiny.write_rows(tmp_path / "own.jsonl", tiny.questions(2)))
    with pytest.raises(DataError, match="--data-root"):
        tunesmith.inspect(llama, snapshot)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("slides.pptx", b"PK\x03\x04\0"),
        ("scan.pdf", b"%PDF-1.4 cut"),
        ("old.txt", b"caf\xe9 au lait"),
    ],
)
def test_a_document_that_cannot_be_read_stops_until_that_is_accepted(llama, folder, name, content):
    (folder / name).write_bytes(content)
    with pytest.raises(DataError, match=f"(?s){name}.*--as-is"):
        tunesmith.inspect(llama, folder)
    found = tunesmith.inspect(llama, folder, as_is=True)
    assert found.used == 1
    assert name in str(found.warnings)


def test_an_archive_beside_its_own_files_loses_nothing(llama, folder):
    with zipfile.ZipFile(folder / "notes.zip", "w") as archive:
        archive.write(folder / "ferry.txt", "ferry.txt")
    assert tunesmith.inspect(llama, folder).used == 1
