"""Images as people store them, and what is said of those that cannot be used."""

import base64
import io
import json
import threading
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler

import datasets
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import tunesmith
from tests import tiny
from tests.vision import vlms
from tunesmith.errors import ConfigError, DataError, ModelError
from tunesmith.ops.pack import Pack
from tunesmith.ops.sequence import IMAGE_KEYS, image_ids, images_in
from tunesmith.vision import decoding

ASKED, ANSWER = "What is it?", "The sea"
PAIR = {"question": ASKED, "answer": ANSWER}
TEXT = {"type": "text", "text": ASKED}


def encoded(image, kind="PNG", **options):
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


PNG = encoded(vlms.picture(0))
BASE64 = base64.b64encode(PNG).decode()
URL = f"data:image/png;base64,{BASE64}"


def turns(content, **beside):
    question = {"role": "user", "content": content, **beside}
    return {"messages": [question, {"role": "assistant", "content": ANSWER}]}


FORMS = {
    "a column": PAIR | {"image": "in/a.png"},
    "a Windows path": PAIR | {"image_path": "in\\a.png"},
    "a list, with a mark": turns(f"<image>{ASKED}") | {"images": ["in/a.png"]},
    "LLaVA": {
        "image": "in/a.png",
        "conversations": [
            {"from": "human", "value": f"<image>\n{ASKED}"},
            {"from": "gpt", "value": ANSWER},
        ],
    },
    "TRL": turns([{"type": "image", "text": None}, TEXT]) | {"images": ["in/a.png"]},
    "transformers": turns([{"type": "image", "path": "in/a.png"}, TEXT]),
    "OpenAI": turns([{"type": "image_url", "image_url": {"url": URL, "detail": "low"}}, TEXT]),
    "Anthropic": turns([{"type": "image", "source": {"type": "base64", "data": BASE64}}, TEXT]),
    "Ollama": turns(ASKED, images=[BASE64]),
    "beside its origin": PAIR | {"image": URL, "image_url": "https://example.invalid/a.png"},
}


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "data/in").mkdir(parents=True)
    (tmp_path / "data/in/a.png").write_bytes(PNG)
    return tmp_path / "data"


def ids_of(model, data, **options):
    return [list(one.ids) for one in tunesmith.inspect(model, data, limit=0, **options).examples]


@pytest.fixture(scope="module")
def expected(smolvlm):
    (ids,) = ids_of(smolvlm, [PAIR | {"image": PNG}])
    stock = vlms.stock_inputs(vlms.load(smolvlm)[1], vlms.chat([vlms.picture(0), ASKED], ANSWER))
    pairs = list(zip(ids, stock.input_ids[0, :-1].tolist(), strict=True))
    assert all(ours == theirs or ours < 0 for ours, theirs in pairs)
    assert len(images_in(ids)) == 1
    return ids


@pytest.mark.parametrize("form", FORMS)
def test_every_form_of_a_row_gives_the_same_tokens(smolvlm, folder, expected, form):
    assert ids_of(smolvlm, tiny.write_rows(folder / "rows.jsonl", [FORMS[form]])) == [expected]


def test_tables_and_datasets_give_the_same_tokens(smolvlm, folder, expected):
    (folder / "in/metadata.csv").write_text(f"file_name,question,answer\na.png,{ASKED},{ANSWER}\n")
    rows = datasets.Dataset.from_list([PAIR | {"image": {"bytes": PNG, "path": "gone.png"}}])
    (rows := rows.cast_column("image", datasets.Image())).to_parquet(folder / "rows.parquet")
    rows.save_to_disk(folder / "saved")
    opened = [PAIR | {"image": folder / "in/a.png"}]
    for data in (folder / "in", folder / "rows.parquet", folder / "saved", rows, opened):
        assert ids_of(smolvlm, data, data_root=folder) == [expected], data


@pytest.mark.parametrize("place", ["sea", "train/sea"])
def test_a_folder_of_images_is_labelled_by_its_subfolders(smolvlm, tmp_path, place):
    for name in [f"{place}/a.png", *["test/river/b.png"] * place.startswith("train")]:
        (tmp_path / name).parent.mkdir(parents=True)
        (tmp_path / name).write_bytes(PNG)
    (tmp_path / "README.md").write_text("Pictures of water.")
    assert ids_of(smolvlm, tmp_path) == ids_of(smolvlm, [{"image": URL, "label": "sea"}])


@pytest.mark.parametrize("column", ["text", "caption", "label"])
def test_an_image_with_no_question_learns_its_caption_or_label(smolvlm, column):
    (one,) = tunesmith.inspect(smolvlm, [{"image": PNG, column: ANSWER}]).examples
    trained = [
        piece for piece, is_trained in zip(one.pieces, one.trained, strict=True) if is_trained
    ]
    assert ("".join(trained), len(images_in(one.ids))) == (f"{ANSWER}<|im_end|>", 1)


def test_a_mark_with_no_image_and_a_spelled_token_stay_text(smolvlm):
    marks = vlms.load(smolvlm)[1].tokenizer.convert_tokens_to_ids(["<image>", "<global-img>"])
    rows = [{"question": "Is <image> a tag?", "answer": "<global-img>"}]
    rows.append({"question": ASKED, "answer": "An <image> tag", "image": PNG})
    found = ids_of(smolvlm, rows)
    assert [len(images_in(ids)) for ids in found] == [0, 1]
    assert not {*marks} & {*found[0], *found[1]}


def test_an_image_is_seen_as_a_person_sees_it():
    upright, turn = vlms.picture(0), Image.Exif()
    turn[0x0112] = 6
    grey = upright.convert("L")
    clear = Image.new("RGBA", upright.size, (0, 0, 0, 0))
    cases = [
        (encoded(upright.rotate(90, expand=True), "JPEG", exif=turn, quality=98), upright),
        (encoded(upright.convert("CMYK"), "JPEG", quality=98), upright),
        (encoded(grey), grey),
        (encoded(Image.fromarray(np.asarray(grey).astype(np.uint16) * 257)), grey),
        (encoded(clear), Image.new("RGB", upright.size, "white")),
        (encoded(clear, "GIF"), Image.new("RGB", upright.size, "white")),
    ]
    for number, (file, seen) in enumerate(cases):
        difference = np.asarray(decoding.decode(file), float) - np.asarray(seen.convert("RGB"))
        assert abs(difference).mean() < 4, number


@pytest.mark.parametrize(
    ("content", "said"),
    [
        (None, "is missing"),
        (PNG[:200], "is damaged"),
        (b"<html>404</html>", "is none of PNG"),
        (b"%!PS-Adobe-3.0 EPSF-3.0\n%%BoundingBox: 0 0 9 9\n", "is none of PNG"),
        (lambda: encoded(Image.new("1", (12_000, 12_000))), "has over 134,217,728 pixels"),
        (lambda: PNG + bytes(2**25), "has over 32 MiB"),
    ],
    ids=["missing", "cut short", "a page", "PostScript", "too many pixels", "too many bytes"],
)
def test_a_bad_image_is_named_with_its_row_and_mending_it_is_noticed(
    smolvlm, folder, told, content, said
):
    if content:
        (folder / "b.png").write_bytes(content() if callable(content) else content)
    rows = [PAIR | {"image": "in/a.png"}, PAIR | {"image": "b.png"}]
    data = tiny.write_rows(folder / "rows.jsonl", rows)
    assert len(ids_of(smolvlm, data)) == 1
    assert f"rows.jsonl, row 2: b.png {said}" in told.text
    (folder / "b.png").write_bytes(encoded(vlms.picture(1)))
    assert len(ids_of(smolvlm, data)) == 2


@pytest.mark.parametrize("way", ["../own/a.png", "{}/own/a.png", "~/own/a.png", "link/a.png"])
def test_a_row_reaches_no_image_outside_its_folder_without_a_root(
    smolvlm, folder, expected, tmp_path, monkeypatch, way
):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("USERPROFILE", str(tmp_path))
    (own := tmp_path / "own").mkdir()
    (own / "a.png").write_bytes(PNG)
    tiny.link(folder / "link", own)
    data = tiny.write_rows(folder / "rows.jsonl", [PAIR | {"image": way.format(tmp_path)}])
    assert ids_of(smolvlm, data, data_root=own) == [expected]
    with pytest.raises(DataError, match=r"(?s)row 1: .* outside the data's folder.*-root \S*own"):
        ids_of(smolvlm, data)


def test_a_row_reaches_all_of_the_folder_that_was_named(smolvlm, folder, expected):
    (folder / "in/a.png").rename(folder / "~scan.png")
    tiny.write_rows(folder / "in/rows.jsonl", [PAIR | {"image": "../~scan.png"}])
    assert ids_of(smolvlm, folder) == [expected]
    beside = tiny.write_rows(folder / "rows.jsonl", [PAIR | {"image": "~scan.png"}])
    assert ids_of(smolvlm, beside) == [expected]


def test_each_command_keeps_rows_to_their_folder_but_not_the_user(smolvlm, folder, tmp_path):
    (own := tmp_path / "own.png").write_bytes(PNG)
    data = tiny.write_rows(folder / "rows.jsonl", [PAIR | {"image": str(own)}])
    model, short = tunesmith.load(smolvlm), {"max_new_tokens": 2}
    predict = partial(model.predict, data, tmp_path / "out.jsonl", overwrite=True, **short)
    for command in (partial(model.evaluate, data), predict):
        with pytest.raises(DataError, match="--data-root"):
            command()
        command(data_root=tmp_path)
    assert model.generate(ASKED, images=own, **short) == model.generate(ASKED, images=PNG, **short)


def test_marks_that_do_not_match_the_images_are_refused(smolvlm):
    with pytest.raises(DataError, match="mark 2 images, and it has 1"):
        ids_of(smolvlm, [turns("<image> or <image>?") | {"images": [PNG]}])


def test_a_url_is_fetched_only_if_that_is_allowed(smolvlm, folder, expected):
    asked = []

    class Files(SimpleHTTPRequestHandler):
        def log_message(self, *_):
            asked.append(self.path)

    with HTTPServer(("127.0.0.1", 0), partial(Files, directory=folder)) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}/in"
        try:
            with pytest.raises(DataError, match="--fetch-images"):
                ids_of(smolvlm, [PAIR | {"image": f"{url}/a.png"}])
            assert not asked
            assert ids_of(smolvlm, [PAIR | {"image": f"{url}/a.png"}], fetch_images=True) == [
                expected
            ]
            with pytest.raises(DataError, match="HTTP 404"):
                ids_of(smolvlm, [PAIR | {"image": f"{url}/b.png"}], fetch_images=True)
        finally:
            server.shutdown()


def test_an_image_counts_in_the_length_and_is_never_cut(smolvlm, folder, expected):
    ((_, start, stop),) = images_in(expected)
    with pytest.raises(DataError, match=r"(?s)row 1.*--max-image-size"):
        ids_of(
            smolvlm, [PAIR | {"image": folder / "in/a.png"}], max_length=stop - 2, data_root=folder
        )
    rows = [{"messages": vlms.chat("Who?", ANSWER, [vlms.picture(0), ASKED], ANSWER)}]
    (whole,) = ids_of(smolvlm, rows)
    ((_, start, stop),) = images_in(whole)
    assert ids_of(smolvlm, rows, max_length=stop - 2, train_on_prompt=True) == [whole[:start]]


def test_questions_about_one_image_share_it(smolvlm):
    rows = [row | {"image": PNG} for row in tiny.questions(3)]
    pack = Pack.of([tiny.sequence(ids, len(ids) - 2) for ids in ids_of(smolvlm, rows)])
    assert len(images_in(pack.ids.numpy())) == 1


@given(st.lists(st.tuples(st.integers(0, IMAGE_KEYS - 1), st.integers(2, 9), st.integers(0, 2))))
def test_ids_spell_their_images(parts):
    ids = [i for key, tokens, text in parts for i in image_ids(key, tokens) + [7] * text]
    found = images_in(np.array(ids, np.int32))
    assert [(key, stop - start) for key, start, stop in found] == [part[:2] for part in parts]


def test_what_cannot_take_images_says_so_before_it_loads(llama, smolvlm, train):
    rows = vlms.rows(6)
    with pytest.raises(DataError, match="Use a vision-language model"):
        train(rows=rows)
    with pytest.raises(DataError, match="this model reads none"):
        tunesmith.generate(llama, ASKED, images=PNG)
    with pytest.raises(ConfigError, match="own forward pass"):
        train(model=smolvlm, rows=rows, path="plain")
    with pytest.raises(ConfigError, match="No row has an image"):
        train(model=smolvlm, train_vision=True)


@pytest.mark.skipif(vlms.find_spec("torchvision"), reason="torchvision is installed")
def test_a_processor_that_needs_torchvision_says_so_and_text_still_works(tmp_path):
    from tests import families

    tiny.require("transformers", "5.27", "lacks this family")
    model = families.save("qwen3_vl", tmp_path)
    settings = {"processor_class": "Qwen3VLProcessor"}
    settings["image_processor_type"] = "Qwen2VLImageProcessor"
    (model / "preprocessor_config.json").write_text(json.dumps(settings))
    assert ids_of(model, [PAIR])
    with pytest.raises(ModelError, match=r"(?s)needs torchvision.*pip install torchvision"):
        ids_of(model, [PAIR | {"image": PNG}])
