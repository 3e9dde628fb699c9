"""The Modelfile's template in Ollama itself, against the Jinja template in transformers."""

import pytest
import transformers

import tunesmith
from tests import servers, tiny

LAST = (
    "{% set told = messages[0]['role'] == 'system' %}{% for m in messages[1 if told else 0:] %}"
    "{% if m['role'] == 'user' %}[INST]{% if told and loop.last %}{{ messages[0]['content'] }}\n\n"
    "{% endif %}{{ m['content'] }}[/INST]{% else %}{{ m['content'] }}</s>{% endif %}{% endfor %}"
)
TRIMMED = tiny.CHATML.replace("m['content']", "m['content'] | trim")
NUMBERED = "{{ messages | length }} turns: " + tiny.CHATML
TURNS = [("system", " S\n"), ("user", "\n A é "), ("assistant", " B"), ("user", "C\n\n")]
MESSAGES = [{"role": role, "content": content} for role, content in TURNS]


@pytest.fixture(scope="module")
def ollama(tmp_path_factory):
    with servers.ollama(tmp_path_factory.mktemp("ollama")) as running:
        yield running


@pytest.fixture
def create(ollama, tmp_path):
    """Gives Ollama a model with a template, and returns what transformers makes of a chat."""

    def with_template(template, **options):
        base = tiny.save_model(tmp_path / "base", template=template, hidden_size=64, head_dim=16)
        tunesmith.export(base, tmp_path / "m.gguf", check=False, **options)
        ollama.create(tmp_path / "Modelfile")
        folder = tunesmith.export(base, tmp_path / "hf", check=False, **options)
        render = transformers.AutoTokenizer.from_pretrained(folder).apply_chat_template
        return lambda turns: render(turns, add_generation_prompt=True, tokenize=False)

    return with_template


@pytest.mark.parametrize("system", [None, "Be brief."])
@pytest.mark.parametrize("template", [LAST, TRIMMED], ids=["system last", "trimmed"])
def test_a_template_that_moves_or_trims_text_is_followed(ollama, create, template, system):
    stock = create(template, system=system)
    for turns in (MESSAGES, MESSAGES[:2], MESSAGES[1:], MESSAGES[1:2]):
        assert ollama.prompt(turns) == stock(turns)
    assert ("Be brief." in stock(MESSAGES[1:])) == bool(system)


def test_a_chat_that_the_modelfile_would_get_wrong_is_refused(ollama, create):
    stock = create(NUMBERED)
    assert ollama.prompt(MESSAGES[1:2]) == stock(MESSAGES[1:2])
    with pytest.raises(AssertionError, match="takes one question a chat"):
        ollama.prompt(MESSAGES[1:])
