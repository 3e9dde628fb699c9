"""What was judged is what is shipped: one input gives one prompt, wherever the model runs."""

import csv
import json

import openai
import pytest
import transformers

import tunesmith
from tests import servers, tiny
from tests.servers import post
from tunesmith.inference.ticket import Ticket

SYSTEM = 'Reply as {"kind": {"of": "{{ it }}"}}.\n\nA \\ stays, as do {% this %} and {# café #}.'
SHAPE = {"type": "object", "properties": {"to": {"type": "string", "description": "Where"}}}
TOOLS = [{"type": "function", "function": {"name": "go", "description": "Go", "parameters": SHAPE}}]
DATED = "<|im_start|>{{ strftime_now('%d %B %Y') }}<|im_end|>" + tiny.CHATML
CASES = {
    "system": (tiny.CHATML, {}, {}),
    "date": (DATED, {}, {"template_date": "2020-02-03"}),
    "tools": (tiny.CHATML, {"tools": TOOLS}, {"chat_template": "builtin"}),
}


@pytest.fixture
def asked(monkeypatch):
    """The prompt ids of each reply that a call has the model write."""
    prompts, start = [], Ticket.__init__

    def noting(self, request, *others):
        prompts.append(list(request.ids))
        start(self, request, *others)

    def during(call, *arguments, **options):
        prompts.clear()
        call(*arguments, **options)
        return sorted(prompts)

    monkeypatch.setattr(Ticket, "__init__", noting)
    return during


@pytest.mark.parametrize("case", CASES)
def test_bare_texts_get_the_prompt_of_the_verdict_everywhere(train, asked, tmp_path, case):
    servers.program("llama-server"), servers.program("ollama")
    template, beside, options = CASES[case]
    wide = {"hidden_size": 64, "head_dim": 16, "max_position_embeddings": 1024}
    base = tiny.save_model(tmp_path / "base", template=template, **wide)

    def chat_of(row):
        turns = {"system": SYSTEM, "user": row["text"], "assistant": row["label"]}
        return {"messages": [{"role": r, "content": text} for r, text in turns.items()]} | beside

    rows, unseen = tiny.tickets(14)[:12], tiny.tickets(14)[12:]
    chats, held_out = (list(map(chat_of, some)) for some in (rows, unseen))
    run = train(model=base, rows=chats, eval_data=held_out, max_steps=1, samples=2, **options)
    answers = json.loads((run.path / "answers.json").read_text())["answers"]
    judged = sorted(one["ids"] for one in answers if one["kind"] == "held_out")
    assert len(judged) == 2
    texts = [row["text"] for row in unseen]
    bare = [[{"role": "user", "content": text}] for text in texts]
    with (table := tmp_path / "texts.csv").open("w", newline="") as file:
        csv.writer(file).writerows([["id", "text"], *enumerate(texts)])

    few = {"max_new_tokens": 1}
    assert asked(tunesmith.evaluate, run, unseen) == judged
    assert asked(tunesmith.compare, run) == sorted(2 * judged)
    assert asked(tunesmith.compare, run, unseen) == sorted(2 * judged)
    assert asked(tunesmith.predict, run, table, tmp_path / "out.csv", **few) == judged
    assert asked(tunesmith.generate, run, texts, **few) == judged
    with tunesmith.serve(run, block=False, port=0, base=False) as server:
        create = openai.OpenAI(base_url=f"{server.url}/v1", api_key="none").chat.completions.create
        served = [asked(create, model="run", messages=turns, max_tokens=1)[0] for turns in bare]
    assert sorted(served) == judged

    exported = run.export(tmp_path / "hf", check=False)
    assert asked(tunesmith.predict, exported, table, tmp_path / "again.csv", **few) == judged
    for folder in (run.path / "adapter", exported):
        stock = transformers.AutoTokenizer.from_pretrained(folder)
        ids = stock.apply_chat_template(bare, add_generation_prompt=True)["input_ids"]
        assert sorted(ids) == judged

    with servers.llama_server(run.export(tmp_path / "m.gguf", check=False), "--jinja") as url:
        prompts = [post(f"{url}/apply-template", messages=turns)["prompt"] for turns in bare]
        split = {"add_special": True, "parse_special": True}
        ids = [post(f"{url}/tokenize", content=text, **split)["tokens"] for text in prompts]
        sampling = servers.session().get(f"{url}/props").json()["default_generation_settings"]
    assert (sorted(ids), sampling["params"]["temperature"]) == (judged, 0)

    with servers.ollama(tmp_path) as ollama:
        ollama.create(tmp_path / "Modelfile")
        ids = [stock.encode(ollama.prompt(turns), add_special_tokens=False) for turns in bare]
        counted = [ollama.chat(turns, most=1)["prompt_eval_count"] for turns in bare]
    assert (sorted(ids), counted) == (judged, list(map(len, ids)))
