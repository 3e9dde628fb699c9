import hashlib
import json
import os
import re
import shlex
import shutil
import subprocess
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from unittest.mock import Mock

import huggingface_hub
import pytest
import torch
from safetensors.torch import load_file, save_file

import tunesmith
from tests import servers, tiny
from tunesmith.errors import ModelError
from tunesmith.models.build import open_model
from tunesmith.models.sources import find_repository


class Hub(BaseHTTPRequestHandler):
    """As the Hub does, it lists a gated model's files to anyone and refuses to send them."""

    def do_GET(self):
        if "/org/mine" in self.path:
            self.serve_mine()
        elif "/gated/resolve/" in self.path:
            self.reply(401, {}, "GatedRepo")
        elif "/gated/tree/" in self.path:
            self.reply(200, [{"type": "file", "path": "config.json", "size": 2, "oid": "b" * 40}])
        elif "/gated" in self.path:
            self.reply(200, {"id": "org/gated", "sha": "a" * 40, "gated": "manual"})
        elif "/down" in self.path:
            self.reply(418, {})
        else:
            self.reply(401, {}, "RepoNotFound")

    do_HEAD = do_GET  # noqa: N815

    def serve_mine(self):
        """A private repository with the files of `server.folder`, for the token hf_reads."""
        token, folder = self.headers["Authorization"], self.server.folder
        if self.server.is_limiting:
            self.reply(429, {})
        elif token == "Bearer hf_narrow":
            self.reply(403, {"error": "This token lacks a permission."})
        elif token != "Bearer hf_reads":
            self.reply(401, {})
        elif "/tree/" in self.path and "a" * 40 not in self.path:
            self.reply(404, {})
        elif "/tree/" in self.path:
            sizes = {path.name: path.stat().st_size for path in folder.iterdir()}
            self.reply(
                200, [{"type": "file", "path": n, "size": s, "oid": "b"} for n, s in sizes.items()]
            )
        elif "/resolve/" in self.path:
            file = folder / self.path.rpartition("/")[2]
            self.reply(*(200, file.read_bytes()) if file.exists() else (404, {}, "EntryNotFound"))
        else:
            self.reply(200, {"id": "org/mine", "sha": self.server.described_commit})

    def reply(self, status, body, code=""):
        body = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_response(status)
        headers = {"X-Error-Code": code, "X-Repo-Commit": "a" * 40, "Content-Length": len(body)}
        headers |= {"ETag": hashlib.sha256(body).hexdigest(), "Content-Type": "application/json"}
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(monkeypatch, tmp_path, llama):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        url, constants = f"http://127.0.0.1:{server.server_port}", huggingface_hub.constants
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "ENDPOINT", url)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
        monkeypatch.setattr(constants, "HF_TOKEN_PATH", str(tmp_path / "token"))
        monkeypatch.delenv("HF_TOKEN", raising=False)
        server.folder, server.is_limiting, server.described_commit = llama, False, "a" * 40
        yield server
        server.shutdown()


@pytest.mark.usefixtures("hub")
@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("org/gated", r"is gated.*\nAccept its terms at https://huggingface.co/org/gated"),
        ("hf://org/typo", "org/typo: no such folder here, and no such model"),
        ("not a name", "no such folder"),
        ("org/down", "cannot be reached"),
        ("./models/mine", "no such folder"),
    ],
)
def test_a_model_that_cannot_be_had_says_why(name, message):
    with pytest.raises(ModelError, match=message):
        find_repository(name)


@pytest.mark.parametrize(
    ("token", "message"),
    [
        ("", "no such model.*\n.*private model, run `hf auth login"),
        ("hf_expired", "does not accept your token.*\n.*set HF_TOKEN"),
        ("hf_narrow", "403: This token lacks a permission.*\n.*set HF_TOKEN"),
    ],
)
def test_a_refused_token_is_named_and_another_one_works(hub, monkeypatch, token, message):
    monkeypatch.setenv("HF_TOKEN", token)
    with pytest.raises(ModelError, match=message):
        find_repository("org/mine")
    monkeypatch.setenv("HF_TOKEN", "hf_reads")
    assert open_model(find_repository("org/mine")).weight_files()


def test_a_rate_limit_and_offline_mode_are_named_and_pass(hub, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "hf_reads")
    with monkeypatch.context() as patch, pytest.raises(ModelError, match="Unset HF_HUB_OFFLINE"):  # noqa: PT012
        patch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
        find_repository("org/mine")
    hub.is_limiting = True
    monkeypatch.setattr("huggingface_hub.utils._http.time", Mock(wraps=time, sleep=Mock()))
    with pytest.raises(ModelError, match="limiting your requests"):
        find_repository("org/mine")
    hub.is_limiting = False
    assert find_repository("org/mine").commit == "a" * 40


def test_a_mirror_that_describes_another_commit_than_it_serves_still_works(hub, monkeypatch):
    tiny.require("huggingface_hub", "2.8", "asks the mirror about the commit all the same")
    monkeypatch.setenv("HF_TOKEN", "hf_reads")
    hub.described_commit = "c" * 40
    assert open_model(find_repository("org/mine")).weight_files()


def test_only_the_chosen_weights_are_downloaded_and_a_damaged_copy_can_be_replaced(
    hub, llama, tmp_path, monkeypatch, told
):
    monkeypatch.setenv("HF_TOKEN", "hf_reads")
    hub.folder = shutil.copytree(llama, tmp_path / "published")
    tiny.random_model("llama").save_pretrained(tmp_path / "old", max_shard_size="40KB")
    shutil.copytree(tmp_path / "old", hub.folder, dirs_exist_ok=True)
    model = open_model(find_repository("org/mine"))
    assert not model.is_downloaded
    (file,) = model.weight_files()
    assert list(file.parent.glob("*.safetensors")) == [file]
    assert model.is_downloaded
    assert not told.text

    os.truncate(file, 5000)
    with pytest.raises(ModelError, match="cut short") as refusal:
        model.weight_files()
    subprocess.run(shlex.split(refusal.value.remedy.partition("run: ")[2]), check=True)
    assert model.weight_files()[0].read_bytes() == (llama / "model.safetensors").read_bytes()


def suggested_model(name, message):
    with pytest.raises(ModelError, match=message) as refusal:
        open_model(find_repository(str(name)))
    (path,) = shlex.split(refusal.value.remedy.partition(": ")[2])
    return open_model(find_repository(path)).repository.folder


@pytest.mark.parametrize(
    "places",
    [["my model"], ["checkpoint-900", "checkpoint-1000"], ["snapshots/fff", "snapshots/abc"]],
)
def test_a_model_further_down_is_pointed_to(llama, tmp_path, places):
    for place in places:
        shutil.copytree(llama, tmp_path / place)
    if (tmp_path / "snapshots").exists():
        (tmp_path / "refs").mkdir()
        (tmp_path / "refs/main").write_text("abc")
    assert suggested_model(tmp_path, "further down") == tmp_path / places[-1]


@pytest.mark.parametrize("file", ["config.json", "model.safetensors"])
def test_a_file_of_a_model_points_to_its_folder(llama, file):
    assert suggested_model(llama / file, "is a file") == llama


def test_a_page_on_the_hub_points_to_its_id():
    with pytest.raises(ModelError, match=r"by its id: org/mine$"):
        find_repository("https://huggingface.co/org/mine/tree/main")


@pytest.mark.parametrize("name", ["", "tiny.gguf"])
def test_a_gguf_file_is_named_as_one(tmp_path, name):
    (tmp_path / "tiny.gguf").write_bytes(b"GGUF")
    with pytest.raises(ModelError, match=r"GGUF \(tiny.gguf\).*\n.*converted from"):
        open_model(find_repository(str(tmp_path / name)))


def test_a_git_lfs_pointer_is_named_and_its_command_fetches_the_file(llama, tmp_path):
    servers.program("git-lfs")
    shutil.copytree(llama, tmp_path / "origin")
    script = """
        git init -q origin && cd origin && git lfs install --local && git lfs track '*.safetensors'
        git add . && git -c user.name=a -c user.email=a@example.org commit -qm weights && cd ..
        GIT_LFS_SKIP_SMUDGE=1 git clone -q origin 'my clone'
    """
    subprocess.run(["sh", "-ec", script], cwd=tmp_path, check=True)
    model = open_model(find_repository(str(tmp_path / "my clone")))
    with pytest.raises(ModelError, match="Git LFS pointer") as refusal:
        model.weight_files()
    subprocess.run(["sh", "-ec", refusal.value.remedy.partition("run: ")[2]], check=True)
    assert model.weight_files()[0].read_bytes() == (llama / "model.safetensors").read_bytes()


@pytest.mark.parametrize("method", ["lora", "full"])
def test_a_pad_token_past_the_embeddings_is_left_unset(train, llama, tmp_path, told, method):
    edit_config(folder := shutil.copytree(llama, tmp_path / "model"), pad_token_id=tiny.VOCABULARY)
    run = train(model=folder, method=method)
    assert f"pad_token_id {tiny.VOCABULARY} is past" in told.text
    tiny.assert_same_run(train("clean", method=method).path, run.path)
    assert tiny.load_stock(run.export(tmp_path / "out")).config.pad_token_id is None


def test_a_stale_vocabulary_size_is_named_with_the_right_one(llama, tmp_path):
    edit_config(folder := shutil.copytree(llama, tmp_path / "model"), vocab_size=400)
    with pytest.raises(ModelError, match="fit config") as refusal:
        tunesmith.export(folder, tmp_path / "out")
    edit_config(folder, vocab_size=int(re.search(r"vocab_size to (\d+)", refusal.value.remedy)[1]))
    both = (llama, tunesmith.export(folder, tmp_path / "out"))
    torch.testing.assert_close(*(tiny.logits_of(tiny.load_stock(one)) for one in both))


def link_to_nothing(folder):
    (folder / "model.safetensors").unlink()
    (folder / "model.safetensors").symlink_to("../../blobs/0123")


def edit_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def drop_a_tensor(folder):
    tensors = {k: w.clone() for k, w in load_file(folder / "model.safetensors").items()}
    del tensors["model.norm.weight"]
    save_file(tensors, folder / "model.safetensors")


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda f: (f / "config.json").unlink(), "no config.json"),
        (lambda f: (f / "config.json").write_text("{"), "not valid JSON"),
        (lambda f: edit_config(f, model_type="novel"), "upgrade transformers"),
        (lambda f: edit_config(f, model_type="novel", auto_map={}), "never runs code"),
        (lambda f: edit_config(f, model_type="t5"), "not a decoder"),
        (lambda f: edit_config(f, intermediate_size=64), "fit config.json"),
        (lambda f: [path.unlink() for path in f.glob("tokenizer*")], "tokenizer cannot be loaded"),
        (lambda f: os.truncate(f / "model.safetensors", 5000), "damaged or cut short"),
        (lambda f: (f / "model.safetensors").unlink(), "model.safetensors is missing"),
        (drop_a_tensor, "model.norm.weight"),
        (link_to_nothing, "cp -rL"),
        (lambda f: (f / "model.safetensors").write_text("version https://git-lfs"), "LFS pointer"),
        (lambda f: (f / "model.safetensors").rename(f / "consolidated.pth"), "Mistral's own"),
        (lambda f: edit_config(f, tie_word_embeddings=False), "set tie_word_embeddings to true"),
        (lambda f: edit_config(f, transformers_weights="../a.safetensors"), "no safetensors file"),
    ],
)
def test_a_damaged_model_folder_says_what_is_wrong(train, llama, tmp_path, damage, message):
    damage(folder := shutil.copytree(llama, tmp_path / "model"))
    with pytest.raises(ModelError, match=message):
        train(model=folder)
    with pytest.raises(ModelError, match=message):
        tunesmith.export(folder, tmp_path / "out")
    assert not (tmp_path / "run").exists()


@pytest.mark.real_model
def test_a_hub_model_has_one_name_and_a_commit():
    plain, prefixed = find_repository(tiny.SMOL), find_repository(f"hf://{tiny.SMOL}")
    assert plain == prefixed
    assert len(plain.commit) == 40


@pytest.mark.parametrize(
    "change",
    [
        {"model_type": "llama9"},
        {"hidden_size": {"text": 32}},
        {"hidden_act": "silu9"},
        {"rope_parameters": {"rope_type": "yarn9", "rope_theta": 1e4}},
        {"attention_bias": True},
    ],
    ids=str,
)
def test_a_model_that_needs_a_newer_transformers_says_so(train, llama, tmp_path, change):
    folder = shutil.copytree(llama, tmp_path / "model")
    edit_config(folder, transformers_version="9.1.0.dev0", **change)
    for use in (
        lambda: tunesmith.generate(folder, "a", max_new_tokens=1),
        lambda: train(model=folder),
    ):
        with pytest.raises(ModelError, match=r"saved by transformers 9\.1\.0.*install --upgrade"):
            use()


def test_the_version_that_saved_a_model_is_blamed_only_if_it_is_newer_and_matters(llama, tmp_path):
    folder = shutil.copytree(llama, tmp_path / "model")
    edit_config(folder, transformers_version="9.1.0")
    tunesmith.generate(folder, "a", max_new_tokens=1)
    edit_config(folder, transformers_version="4.40.0", attention_bias=True)
    with pytest.raises(ModelError, match="do not fit") as refusal:
        tunesmith.generate(folder, "a", max_new_tokens=1)
    assert "upgrade" not in refusal.value.remedy
