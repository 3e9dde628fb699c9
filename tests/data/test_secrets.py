"""The scanner, and that no way of reading data lets a secret past it."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import tunesmith
from tests import keys, tiny
from tests.data.remedies import trained
from tunesmith.config import Settings
from tunesmith.data.readers import documents
from tunesmith.data.secrets.removal import without_secrets
from tunesmith.data.secrets.scanner import find_secrets

PLACES = [
    "{}",
    "Log in with {}.",
    "密钥是{}。",
    'client = Client("{}")',
    "TOKEN=${{TOKEN:-{}}}",
    '"first line\\n{}\\nthird"',
    "+{}",
    "| prod | `{}` |",
]
ORDINARY = [
    "The secret: patience and good soil.",
    "The secret ingredient is 100ml of cream.",
    "Forgot your password? Passwords: choose long ones.",
    "My password is incorrect, and the password reset link is expired.",
    "The password hash is <h32>.",
    'api_key = "YOUR_API_KEY"',
    "OPENAI_API_KEY=sk-" + "x" * 48,
    "aws_access_key_id = AKIA" + "IOSFODNN7EXAMPLE",
    'password = os.environ["DB_PASSWORD"]',
    "password: SecretStr",
    "token = self.oauth2Client.fetchToken2(scope)",
    "GITHUB_TOKEN: ${{ secrets.GITHUB_TOKEN }}",
    "postgres://user:password@localhost:5432/db and http://host:8080?to=me@example.org",
    "Fixed in commit <h40>, with sha256 <h64>.",
    '{"key": "<h32>", "token": "<h32>", "id": "<h8>-<h4>-<h4>-<h4>-<h12>"}',
    '{"key": "<a22>", "next_page_token": "<a60>", "public_key": "<b44>"}',
    "Idempotency-Key: <h8>-<h4>-<h4>-<h4>-<h12>",
    "cache-key-<h32>, call_<a24>, chatcmpl-<a29>, pk_live_<a24>",
    "![](data:image/png;base64,<b50000>)",
    "See https://example.com/sk-telecom-announces-its-plans-for-the-2024-season",
    'if line.startswith("-----BEGIN PRIVATE KEY-----"):',
]


@pytest.mark.parametrize("provider", keys.PREFIXED)
def test_a_providers_key_is_removed_whole_wherever_it_stands(provider):
    for seed, place in enumerate(PLACES):
        text, _ = without_secrets(place.format(keys.key(provider, seed)))
        assert text == place.format("[removed]")


@pytest.mark.parametrize("number", range(len(keys.NAMED)))
def test_a_secret_with_no_prefix_is_known_by_its_name_or_place(number):
    text, secret = keys.named(keys.NAMED[number])
    kept, _ = without_secrets(f"The sea.\n{text}\nThe moon.")
    assert secret[:6] not in kept
    assert secret[-6:] not in kept
    assert (kept[:9], kept[-10:]) == ("The sea.\n", "\nThe moon.")


@pytest.mark.parametrize("form", ORDINARY)
def test_prose_placeholders_hashes_and_ids_are_not_secrets(form):
    assert find_secrets(keys.drawn(form)) == []


def test_real_data_loses_only_the_passwords_that_a_tool_returned(shared):
    files = (file for file in shared.rglob("*") if file.is_file())
    found = {
        (file.name, secret.kind)
        for file in files
        for secret in find_secrets(file.read_text("utf-8", "replace"))
    }
    assert found == {("glaive_toolcall_zh.json", "password")}


def test_a_fields_name_gives_its_value_away_and_every_copy_in_the_row_goes():
    secret = keys.drawn("<h32>")
    row = {"say": f"Use {secret}.", "call": [{"api_key": secret, "n": 1}], "md5": secret[::-1]}
    assert without_secrets(row) == (
        json.loads(json.dumps(row).replace(secret, "[removed]")),
        "API key",
    )


@settings(derandomize=True, max_examples=150)
@given(st.sampled_from(keys.NAMED), st.integers(0, 400), st.sampled_from(["sea ", "字", "a\n"]))
def test_no_border_between_passages_hides_a_secret(form, offset, filler):
    text, secret = keys.named(form)
    whole = f"{(filler * 800)[: 400 + offset]}\n{text}\n{filler * 1500}"
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(documents, "PASSAGE", 700)
        passages = list(documents.passages([whole]))
    assert "".join(passages) == whole
    assert secret[-6:] not in "".join(without_secrets(passage)[0] for passage in passages)


KEY = keys.key("hugging face")
CALL = {"type": "function", "function": {"name": "log_in", "arguments": json.dumps({"as": KEY})}}
ROWS = {
    "sft": {
        "messages": [
            {"role": "system", "content": f"Use {KEY}"},
            {"role": "user", "content": f"Is {KEY} good?"},
            {"role": "assistant", "tool_calls": [CALL]},
            {"role": "tool", "content": f"{KEY} works"},
            {"role": "assistant", "content": f"Yes, {KEY} does."},
        ]
    },
    "dpo": {"prompt": KEY, "chosen": f"No {KEY}", "rejected": f"Yes {KEY}"},
    "kto": {"prompt": KEY, "completion": KEY, "label": True},
    "grpo": {"prompt": f"Try {KEY}", "answer": KEY, "id": KEY},
    "distill": {"question": "Which?", "answer": KEY, "teacher_context": KEY},
    "auto": {"text": f"The key is {KEY}"},
}


@pytest.mark.parametrize("objective", ROWS)
def test_no_objective_stores_a_secret_unless_it_is_kept(llama, tmp_path, told, objective):
    def stored(name, row, **options):
        path = tiny.write_rows(tmp_path / "rows.jsonl", [row])
        options |= {"objective": objective, "max_broken": 1, "chat_template": "builtin"}
        folder = tunesmith.prepare(llama, path, tmp_path / name, **options)
        assert options.get("keep_secrets") or KEY not in (folder / "store.json").read_text("utf-8")
        return {file.name: file.read_bytes() for file in folder.glob("*.bin")}

    by_hand = stored("by-hand", json.loads(json.dumps(ROWS[objective]).replace(KEY, "[removed]")))
    assert stored("kept", ROWS[objective], keep_secrets=True) != by_hand
    assert "secrets are replaced" not in told.text
    assert stored("removed", ROWS[objective]) == by_hand
    assert "rows.jsonl, row 1: Hugging Face token" in told.text
    assert KEY not in told.text


def test_a_long_document_loses_its_secrets(llama, tmp_path, monkeypatch):
    monkeypatch.setattr(documents, "PASSAGE", 300)
    (path := tmp_path / "notes.txt").write_text(f"The sea and the moon.\nUse {KEY}\n" * 20)
    found = tunesmith.inspect(llama, path, limit=0, max_length=64)
    assert "".join(trained(found)).count("[removed]") == 20
    assert found.warnings[0].count("row 1") == 1


def test_no_file_of_a_run_quotes_a_secret(train, tmp_path, told):
    rows = [{"question": f"Key {n}?", "answer": f"It is {KEY}"} for n in range(8)]
    questions = tiny.write_rows(tmp_path / "q.jsonl", [{"question": KEY, "answer": "sea"}])
    run = train(rows=rows, questions=questions, system=f"Use {KEY}", samples=2, max_length=256)
    assert not any(KEY.encode() in f.read_bytes() for f in run.path.rglob("*") if f.is_file())
    assert "q.jsonl, row 1: Hugging Face token" in told.text
    assert "row 8: Hugging Face token" in (run.path / "report.html").read_text("utf-8")


def test_a_stream_is_scanned_too(train, told, tmp_path):
    rows = tiny.write_rows(tmp_path / "rows.jsonl", [{"text": f"Use {KEY} for the sea."}] * 40)
    run = train(rows=rows, stream=True, max_steps=1)
    assert "row 20: Hugging Face token\n  and 20 more" in told.text
    assert not any(KEY.encode() in f.read_bytes() for f in run.path.rglob("*") if f.is_file())


@pytest.mark.parametrize("value", [True, False])
def test_the_option_of_earlier_releases_keeps_no_secret(value):
    assert Settings.parse({"remove_secrets": value}).data.keep_secrets is False
