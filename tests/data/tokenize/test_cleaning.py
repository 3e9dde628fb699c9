"""End tokens that were typed by hand, and secrets in documents and chats."""

import pytest

import tunesmith
from tests.data.remedies import trained
from tunesmith.data.code.leaks import find_leaks

# Joined here, so that no scanner takes this file for a leak.
PASSWORD, TOKEN = "Tr0ub4" + "dor&3x", "hf_" + "aB3dE5gH7j" * 3 + "kLm9"
KEY_LINE = "MIIEowIBAAKCAQEA" + "x7Qp2Lr9" * 6
PRIVATE_KEY = "-----{0} RSA PRIVATE KEY-----"


@pytest.mark.parametrize("ending", ["<|im_end|>", " </s>\n", "<|eot_id|>", "<|im_end|>" * 2])
def test_a_trailing_end_token_is_the_end_once(llama, ending):
    typed, clean = (
        tunesmith.inspect(llama, [{"prompt": "Q", "completion": "A" + end}]) for end in (ending, "")
    )
    assert typed.examples == clean.examples
    assert "typed by hand" in typed.warnings[0]


@pytest.mark.parametrize("answer", ["Write <|im_end|> to stop.", "It is <s>red</s>"])
def test_an_end_token_that_is_part_of_the_text_stays(llama, answer):
    found = tunesmith.inspect(llama, [{"prompt": "Q", "completion": answer}])
    assert (answer in "".join(found.examples[0].pieces), found.warnings) == (True, [])


@pytest.mark.parametrize(
    ("text", "secret"),
    [
        (f'DB_PASSWORD = "{PASSWORD}"', PASSWORD),
        (f"password: {PASSWORD}", PASSWORD),
        (f"Connect to postgres://app:{PASSWORD[:6]}xyz@db/main.", PASSWORD[:6]),
        (f"Log in with {TOKEN} first.", TOKEN),
        (f"{PRIVATE_KEY.format('BEGIN')}\n{KEY_LINE}\n{PRIVATE_KEY.format('END')}", KEY_LINE),
    ],
)
@pytest.mark.parametrize("is_chat", [False, True])
def test_a_secret_is_a_warning_and_the_flag_removes_it(llama, tmp_path, text, secret, is_chat):
    text = f"The sea.\n{text}\nThe moon."
    (path := tmp_path / "notes.txt").write_text(text)
    data = [{"question": "Q", "answer": text}] if is_chat else path
    found = tunesmith.inspect(llama, data, max_length=256)
    (warning,) = found.warnings
    assert "--remove-secrets" in warning
    assert secret in trained(found)[0]
    assert secret not in warning
    (kept,) = trained(tunesmith.inspect(llama, data, max_length=256, remove_secrets=True))
    assert secret not in kept
    assert "sea." in kept
    assert "The moon." in kept


@pytest.mark.parametrize(
    "text",
    [
        "The secret: patience and good soil.",
        "Forgot your password? Passwords: choose long ones.",
        'api_key = "YOUR_API_KEY"',
        'password = os.environ["DB_PASSWORD"]',
        "Fixed in commit 3f786850e387550fdab836ed7e6dc881de23001b.",
        "See https://example.com/a-very-long-slug-about-the-2024-season",
    ],
)
def test_prose_placeholders_and_checksums_are_not_secrets(text):
    assert find_leaks(text) == []
