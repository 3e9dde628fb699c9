import pytest

import tunesmith
from tests import tiny
from tunesmith.data.chat import rendering
from tunesmith.data.formats.content import Message
from tunesmith.errors import ModelError

LOOPS = "{% for a in range(99999) %}{% for b in range(99999) %}BODY{% endfor %}{% endfor %}"
TWICE = "{% macro f(n, s) %}{% if n %}BODY{% endif %}{% endmacro %}{{ f(60, 'a') }}"
RUNAWAYS = [
    (LOOPS.replace("BODY", ""), "seconds"),
    (TWICE.replace("BODY", "{{ f(n - 1, s) }}{{ f(n - 1, s) }}"), "seconds"),
    (LOOPS.replace("BODY", "a line of text " * 99), "characters"),
    (TWICE.replace("BODY", "{{ f(n - 1, s ~ s) }}"), "characters"),
    ("{{ 'a' * 10 ** 12 }}", "characters"),
    ("{{ 9 ** (9 ** 99) }}", "characters"),
    (
        "{% set ns = namespace(s='a') %}"
        "{% for a in range(99) %}{% set ns.s = ns.s + ns.s %}{% endfor %}",
        "characters",
    ),
]


@pytest.mark.parametrize(("program", "limit"), RUNAWAYS)
def test_a_runaway_template_is_refused_and_another_works(tmp_path, monkeypatch, program, limit):
    monkeypatch.setattr(rendering, "SECONDS", 0.05)
    model = tiny.save_model(tmp_path, template=program + tiny.CHATML)
    with pytest.raises(ModelError, match=f"{limit}.*\n.*--chat-template builtin"):
        tunesmith.inspect(model, tiny.questions(2))
    assert len(tunesmith.inspect(model, tiny.questions(2), chat_template="builtin").examples) == 2


def test_a_long_message_is_no_runaway(tmp_path):
    text = "the sea " * rendering.CHARACTERS
    assert text in tiny.chat_of(tiny.save_tokenizer(tmp_path)).prompt_text([Message("user", text)])
