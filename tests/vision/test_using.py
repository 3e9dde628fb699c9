"""A model that was tuned on images, at work: in commands, pages, a server and llama.cpp."""

import base64
import io
import json
import textwrap

import gguf
import pytest
import torch

import tunesmith
from tests import servers, tiny
from tests.vision import vlms
from tunesmith.cli import main
from tunesmith.errors import ExportError

openai, playwright = map(pytest.importorskip, ("openai", "playwright.sync_api"))
from tests.reports.conftest import browser, page  # noqa: E402, F401

EXACT = {"precision": "fp32", "device": "cpu"}
SHORT = ["--max-new-tokens", "6", "--precision", "fp32"]
ASKED = "What is it?"


@pytest.fixture(scope="module")
def run(smolvlm, tmp_path_factory):
    options = {"max_steps": 2, "learning_rate": 0.003, "train_vision": True, "samples": 2, **EXACT}
    output = tmp_path_factory.mktemp("images") / "run"
    return tunesmith.train(smolvlm, vlms.rows(), eval_data=vlms.rows(), output=output, **options)


@pytest.fixture(scope="module")
def stock(run):
    return vlms.load(run.export(run.path.parent / "merged", dtype="fp32"))


@pytest.fixture(scope="module")
def replies(run, stock):
    """Two image files, and the stock code's reply about each."""
    found = {}
    for number in range(2):
        (image := vlms.picture(number)).save(path := run.path.parent / f"{number}.png")
        found[path] = vlms.stock_reply(*stock, vlms.chat([image, ASKED]), 6)
    assert len({*found.values()}) == 2
    return found


def data_url(path):
    return f"data:image/png;base64,{base64.b64encode(path.read_bytes()).decode()}"


def test_generate_chat_and_predict_see_the_image(run, replies, capsys, monkeypatch, tmp_path):
    for path, reply in replies.items():
        assert main(["generate", str(run.path), ASKED, "--image", str(path), "--json", *SHORT]) == 0
        assert json.loads(capsys.readouterr().out)["text"] == reply
        monkeypatch.setattr("sys.stdin", io.StringIO(f"/image {path}\n{ASKED}\n"))
        assert tunesmith.chat(run, max_new_tokens=6, **EXACT)[-1]["content"] == reply
        capsys.readouterr()
    data = run.path.parent / "rows.csv"
    data.write_text(f"image,question\n0.png,{ASKED}\n1.png,{ASKED}\ngone.png,{ASKED}\n")
    tunesmith.predict(run, data, tmp_path / "out.jsonl", max_new_tokens=6, max_broken=0.5, **EXACT)
    *good, bad = map(json.loads, (tmp_path / "out.jsonl").read_text("utf-8").splitlines())
    assert [row["prediction"] for row in good] == [*replies.values()]
    assert "gone.png is missing" in bad["prediction_error"]


def test_the_server_takes_data_urls_and_no_file_of_its_own(run, smolvlm, replies, browser):  # noqa: F811
    def ask(url, model="run"):
        content = [
            {"type": "image_url", "image_url": {"url": url}},
            {"type": "text", "text": ASKED},
        ]
        messages = [{"role": "user", "content": content}]
        found = client.chat.completions.create(
            model=model, messages=messages, max_tokens=6, temperature=0
        )
        return found.choices[0].message.content

    with tunesmith.serve(run, block=False, port=0, max_length=100, **EXACT) as server:
        client = openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0)
        (base,) = {model.id for model in client.models.list()} - {"run"}
        for number, (path, reply) in enumerate(replies.items()):
            untuned = vlms.stock_reply(
                *vlms.load(smolvlm), vlms.chat([vlms.picture(number), ASKED]), 6
            )
            assert (ask(data_url(path)), ask(data_url(path), base)) == (reply, untuned)
            parts = [{"type": "input_image", "image_url": data_url(path), "detail": "auto"}]
            asked = [{"role": "user", "content": [*parts, {"type": "input_text", "text": ASKED}]}]
            assert client.responses.create(input=asked, max_output_tokens=6).output_text == reply
        for url in (str(path), path.as_uri(), f"{server.url}/a.png"):
            with pytest.raises(openai.BadRequestError, match="data URL"):
                ask(url)

        tab = browser.new_page()
        tab.goto(server.url)
        tab.get_by_label("Images to send").set_input_files(path)
        tab.get_by_label("Message").fill(ASKED)
        with tab.expect_request("**/chat/completions") as sent:
            tab.get_by_role("button", name="Send", exact=True).click()
        assert sent.value.post_data_json["messages"][0]["content"][0]["image_url"][
            "url"
        ] == data_url(path)
        playwright.expect(tab.get_by_alt_text("Your image")).to_be_visible()
        tab.close()


def test_the_pages_show_thumbnails(run, smolvlm, page, tmp_path):  # noqa: F811
    tunesmith.inspect(smolvlm, vlms.rows(), html=tmp_path / "data.html")
    for file in (tmp_path / "data.html", run.path / "report.html"):
        page.goto(file.as_uri())
        widths = page.locator("img.thumbnail").evaluate_all("all => all.map(i => i.naturalWidth)")
        assert widths
        assert {*widths} <= {40, 20, 50}


@pytest.mark.parametrize("kind", ["hf", "adapter"])
def test_the_cards_code_runs(run, kind, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    vlms.picture(0).save("image.png")
    card = (run.export("tuned", to=kind) / "README.md").read_text()
    assert "pipeline_tag: image-text-to-text" in card
    exec(textwrap.dedent(card.partition("## Running it")[2]), {})
    assert "'role': 'assistant'" in capsys.readouterr().out


def test_llama_cpp_has_the_logits_of_transformers_for_an_image(smolvlm, tmp_path, told):
    """The image is one tile, which neither side scales."""
    servers.program("llama-server")
    base, image = tmp_path / "base", vlms.picture(0, 64, 64)
    vlms.save("smolvlm_one_tile", base)
    rows = [{"messages": vlms.chat([image, ASKED], "It runs to the sea.")}]
    options = {"max_steps": 2, "learning_rate": 0.01, "train_vision": True, "samples": 0, **EXACT}
    run = tunesmith.train(base, rows, output=tmp_path / "run", **options)
    file = run.export(tmp_path / "m.gguf", dtype="f32")
    assert "In llama.cpp, on an image" in told.text
    assert "--mmproj mmproj-m.gguf" in (tmp_path / "m.md").read_text()
    model, processor = vlms.load(run.export(tmp_path / "merged", dtype="fp32", check=False))
    image.save(tmp_path / "a.png")
    exact = ["-ctk", "f32", "-ctv", "f32", "-fa", "off", "-c", "256"]
    with servers.llama_server(file, "--mmproj", tmp_path / "mmproj-m.gguf", *exact) as url:
        marker = servers.session().get(f"{url}/props").json()["media_marker"]
        images = [data_url(tmp_path / "a.png").partition(",")[2]]
        body = {"prompt": {"prompt_string": f"What{marker}is", "multimodal_data": images}}
        body |= {"n_predict": 1, "n_probs": tiny.VOCABULARY, "logit_bias": [[70, 1e4]]}
        found = servers.session().post(f"{url}/completion", json=body, timeout=60).json()
    theirs = {t["id"]: t["logprob"] for t in found["completion_probabilities"][0]["top_logprobs"]}
    inputs = processor(text=["What\n\n<image>is"], images=[[image]], return_tensors="pt")
    assert found["tokens_evaluated"] == inputs.input_ids.numel()
    expected = model(**inputs).logits[0, -1].log_softmax(-1)[[*theirs]]
    torch.testing.assert_close(torch.tensor([*theirs.values()]), expected, rtol=0, atol=0.02)


def test_the_projector_keeps_the_tiles_and_replaces_no_other_file(run, tmp_path):
    (tmp_path / "mmproj-m.gguf").write_text("mine")
    with pytest.raises(ExportError, match=r"mmproj-m\.gguf is there already"):
        run.export(tmp_path / "m.gguf", overwrite=True)
    folder = run.export(tmp_path / "folder", to="gguf", quantize="q8_0", check=False)
    fields = gguf.GGUFReader(folder / "mmproj-folder.gguf").fields
    assert fields["clip.vision.preproc_image_size"].contents() == 64


def test_images_need_neither_a_prompt_nor_a_file_of_rows(run, replies, tmp_path, capsys):
    path = next(iter(replies))
    assert main(["generate", str(run.path), "--image", str(path), "--json", *SHORT]) == 0
    reply = json.loads(capsys.readouterr().out)["text"]
    (tmp_path / "new").mkdir()
    (tmp_path / "new/a.png").write_bytes(path.read_bytes())
    tunesmith.predict(run, tmp_path / "new", tmp_path / "out.json", max_new_tokens=6, **EXACT)
    found = json.loads((tmp_path / "out.json").read_text())
    assert [(row["file_name"], row["prediction"]) for row in found] == [("a.png", reply)]


def test_whoever_may_read_an_export_may_read_its_weights(run, stock):
    folders = (run.path / "adapter", run.path.parent / "merged")
    assert len({file.stat().st_mode for folder in folders for file in folder.iterdir()}) == 1
