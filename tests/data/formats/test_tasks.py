"""A row is used for the task that it was written for, or refused by that task's name."""

import json

import pytest

import tunesmith
from tests import tiny
from tests.data.remedies import flags_in, refusal, trained
from tests.data.rows import meaning, turn
from tunesmith.cli import main

ASK, GOOD, BAD = turn("user", "Q"), turn("assistant", "good"), turn("assistant", "bad")
HISTORY = [turn("user", "Hi"), turn("assistant", "context"), ASK]
QA = {"question": "Q", "answer": "good"}


def gemini(role, text):
    return {"role": role, "parts": [{"text": text}]}


PAIRS = {
    "trl": {"prompt": "Q", "chosen": "good", "rejected": "bad"},
    "trl_turns": {"prompt": HISTORY, "chosen": [GOOD], "rejected": [BAD]},
    "trl_implicit": {"chosen": "Q is good", "rejected": "Q is bad"},
    "whole_chats": {"chosen": [*HISTORY, GOOD], "rejected": [*HISTORY, BAD]},
    "ultrafeedback": {"prompt": "Q", "chosen": [ASK, GOOD], "rejected": [ASK, BAD]},
    "llama_factory": {"conversations": HISTORY, "chosen": GOOD, "rejected": BAD},
    "alpaca": {"instruction": "Q", "output": "old", "chosen": "good", "rejected": "bad"},
    "swift": {"messages": [*HISTORY, GOOD], "rejected_response": "bad"},
    "llama_factory_v1": {"chosen_messages": [ASK, GOOD], "rejected_messages": [ASK, BAD]},
    "suffixes": {"question": "Q", "answer_chosen": "good", "answer_rejected": "bad"},
    "stack_exchange": {"question": "Q", "response_j": "good", "response_k": "bad"},
    "hh_rlhf": {
        "chosen": "\n\nHuman: Q\n\nAssistant: good",
        "rejected": "\n\nHuman: Q\n\nAssistant: bad",
    },
    "openai": {
        "input": {"messages": HISTORY},
        "preferred_output": [GOOD],
        "non_preferred_output": [BAD],
    },
    "gemini": {
        "contents": [gemini("user", "Q")],
        "completions": [
            {"score": 0, "completion": gemini("model", "bad")},
            {"score": 1, "completion": gemini("model", "good")},
        ],
    },
    "nova": {
        "schemaVersion": "bedrock-conversation-2024",
        "messages": [
            ASK,
            {
                "role": "assistant",
                "candidates": [
                    {"content": [{"text": "bad"}], "preferenceLabel": "non-preferred"},
                    {"content": [{"text": "good"}], "preferenceLabel": "preferred"},
                ],
            },
        ],
    },
}


@pytest.mark.parametrize("row", PAIRS.values(), ids=PAIRS)
def test_each_answer_of_a_pair_has_the_tokens_that_sft_gives_it(llama, row):
    found = tunesmith.inspect(llama, [row])
    assert (trained(found), found.warnings) == (["good$", "bad$"], [])
    chosen, rejected = found.examples
    assert (chosen.role, rejected.role) == ("chosen", "rejected")
    (alone,) = tunesmith.inspect(llama, [row], answer_column="chosen").examples
    assert (chosen.ids, chosen.trained) == (alone.ids, alone.trained)
    assert rejected.ids[: (start := chosen.trained.index(1))] == chosen.ids[:start]
    assert rejected.trained.index(1) == start


def test_answers_that_begin_alike_or_differ_in_reasoning_are_split_by_turns(llama):
    thinking = GOOD | {"content": "good sea", "reasoning_content": "hm"}
    row = {"prompt": [ASK], "chosen": [thinking], "rejected": [GOOD]}
    found = tunesmith.inspect(llama, [row], chat_template="builtin").examples
    chats = [{"messages": [ASK, answer]} for answer in (thinking, GOOD)]
    alone = tunesmith.inspect(llama, chats, chat_template="builtin").examples
    assert [(one.ids, one.trained) for one in found] == [(one.ids, one.trained) for one in alone]


def test_a_pair_that_is_empty_or_alike_is_left_out_and_one_side_never_cuts_the_other(llama):
    long, pair = "sea " * 60, PAIRS["trl"]
    rows = [
        pair | {"rejected": long},
        pair | {"rejected": "good"},
        pair | {"chosen": long + "a", "rejected": long + "b"},
        pair | {"chosen": " "},
        pair | {"prompt": long},
    ]
    found = tunesmith.inspect(llama, rows, max_length=40)
    assert (trained(found)[0], found.used, found.cut) == ("good$", 1, 1)
    reasons = ["are the same", "same within --max-length", "`chosen` is empty", "leaves no room"]
    assert all(reason in one.reason for reason, one in zip(reasons, found.skipped, strict=True))


def test_answers_to_different_prompts_are_no_pair(llama):
    row = {"chosen": [ASK, GOOD], "rejected": [turn("user", "other"), BAD]}
    assert "follow different prompts" in refusal(tunesmith.inspect, llama, [row]).problem


def test_prepared_pairs_serve_every_pairwise_objective_and_no_other(llama, train, tmp_path):
    folder = tunesmith.prepare(llama, [PAIRS["trl"]], tmp_path / "prepared")
    assert train(rows=folder, max_steps=1).summary.objective == "dpo"
    assert train("orpo", rows=folder, objective="orpo", max_steps=1).summary.objective == "orpo"
    assert "prepared for DPO" in refusal(tunesmith.inspect, llama, folder, objective="sft").problem


@pytest.mark.parametrize("row", PAIRS.values(), ids=PAIRS)
def test_sft_refuses_pairs_and_the_remedy_trains_only_the_chosen_answer(llama, row):
    error = refusal(tunesmith.inspect, llama, [row], objective="sft")
    assert "preference pairs" in error.problem
    found = tunesmith.inspect(llama, [row], **flags_in(error.remedy, "answer_column"))
    assert trained(found) == ["good$"]


@pytest.mark.parametrize(
    ("field", "good", "bad"),
    [
        ("label", True, False),
        ("label", "TRUE", "FALSE"),
        ("kto_tag", 1, 0),
        ("Thumbs Up", "yes", "no"),
        ("feedback", "thumbs_up", "thumbs_down"),
        ("rating", "👍", "👎"),
        ("is_bad", False, True),
    ],
)
@pytest.mark.parametrize("is_chat", [True, False])
def test_labelled_answers_are_for_kto_and_sft_leaves_out_the_bad_only_if_asked(
    llama, is_chat, field, good, bad
):
    rows = [
        ({"messages": [ASK, answer]} if is_chat else QA | {"answer": answer["content"]})
        | {field: label}
        for answer, label in ((GOOD, good), (BAD, bad))
    ]
    found = tunesmith.inspect(llama, rows)
    assert [one.role for one in found.examples] == ["chosen", "rejected"]
    assert (trained(found), found.warnings) == (["good$", "bad$"], [])
    error = refusal(tunesmith.inspect, llama, rows, objective="sft")
    assert "labelled as good or bad" in error.problem
    assert "row 2" in error.problem
    found = tunesmith.inspect(llama, rows, **flags_in(error.remedy, "answer_column"))
    assert (trained(found), [one.row for one in found.skipped]) == (["good$"], [2])


@pytest.mark.parametrize(
    ("row", "kind"),
    [
        (QA | {"image": "boat.png"}, "images"),
        (QA | {"images": [{"bytes": None, "path": "1"}]}, "images"),
        (QA | {"figure": "plots/boat.JPG"}, "images"),
        (QA | {"question": "<image>\nWhat is this?"}, "images"),
        ({"messages": [ASK | {"images": ["a.png"]}, GOOD]}, "images"),
        ({"messages": [turn("user", [{"type": "image_url", "image_url": "a"}]), GOOD]}, "images"),
        ({"contents": [{"parts": [{"fileData": {"mimeType": "video/mp4"}}]}]}, "video"),
        (QA | {"question": "<img>https://example.com/boat.jpeg</img>What is it?"}, "images"),
        ({"text": "Describe it.", "image": [[[114, 36, 81]]]}, "images"),
        (QA | {"image": b"\x89PNG\xff"}, "images"),
        (QA | {"audio": [0.25, -0.5]}, "audio"),
        (QA | {"audios": ["1.wav"]}, "audio"),
    ],
)
def test_media_is_refused_by_name_and_the_remedy_trains_the_other_rows(llama, row, kind):
    assert f"examples with {kind}" in refusal(tunesmith.inspect, llama, [row]).problem
    error = refusal(tunesmith.inspect, llama, [row, QA], answer_column="answer")
    found = tunesmith.inspect(llama, [row, QA], **flags_in(error.remedy, "max_broken"))
    assert [example.row for example in found.examples] == [2]


def test_text_that_makes_sense_alone_is_trained_once_its_image_is_removed(llama):
    rows = [QA | {"image": "boat.png"}]
    assert "remove what refers to the images" in refusal(tunesmith.inspect, llama, rows).remedy
    found = tunesmith.inspect(llama, rows, map_record=lambda row: row | {"image": None})
    assert trained(found) == ["good$"]


@pytest.mark.parametrize("question", ['Fix <img src="a.png">', "Is <video>hello</video> valid?"])
def test_a_question_about_html_needs_no_media(question):
    assert meaning(QA | {"question": question})[0] == ("u", question)


def test_prompts_for_a_reward_are_refused_and_the_remedy_finds_their_answers(llama):
    rows = [
        {"prompt": [turn("user", f"{n}+1?")], "reward_model": {"ground_truth": str(n + 1)}}
        for n in range(3)
    ]
    error = refusal(tunesmith.inspect, llama, rows)
    assert "prompts without answers" in error.problem
    flags = flags_in(error.remedy, "prompt_column", "answer_column")
    assert trained(tunesmith.inspect(llama, rows, **flags)) == ["1$", "2$", "3$"]


@pytest.mark.parametrize(
    ("row", "turns"),
    [
        ({"prompt": "Q", "reward_model": {"ground_truth": "good"}}, [ASK]),
        ({"prompt": HISTORY, "solution": "good"}, HISTORY),
        ({"messages": [*HISTORY, GOOD]}, HISTORY),
        (QA, [ASK]),
        ({"text": "Q", "label": "good"}, [ASK]),
    ],
)
def test_a_prompt_for_grpo_is_what_sft_puts_before_an_answer(llama, train, row, turns):
    (prompt,) = tunesmith.inspect(llama, [row], objective="grpo").examples
    (chat,) = tunesmith.inspect(llama, [{"messages": [*turns, GOOD]}]).examples
    start = len(chat.trained) - chat.trained[::-1].index(0, chat.trained[::-1].index(1))
    assert (prompt.role, prompt.ids, any(prompt.trained)) == ("prompt", chat.ids[:start], False)
    seen = []
    options = {"generations": 2, "max_new_tokens": 1, "max_steps": 1}
    train(rows=[row], reward=lambda answer: seen.extend(answer) or [0] * len(answer), **options)
    assert set(seen) == {"good"}


def test_a_stray_row_of_another_task_is_skipped_with_a_warning(llama):
    found = tunesmith.inspect(llama, [*tiny.questions(30), PAIRS["trl"]])
    (warning,) = found.warnings
    assert "row 31: it is a preference pair" in warning


@pytest.mark.parametrize(
    ("row", "answer"),
    [
        ({"text": "T", "label": "billing"}, "billing"),
        ({"text": "T", "label": 0}, "0"),
        ({"text": "T", "label": False}, "false"),
        ({"text": "T", "label": 3, "label_text": "billing"}, "billing"),
        ({"Text": "T", "Category": "billing", "id": 7}, "billing"),
        ({"sentence": "T", "labels": ["a", "b"]}, "a, b"),
    ],
)
def test_a_text_with_a_label_is_classification(row, answer):
    assert meaning(row) == [("u", "T"), ("a*", answer)]


def test_classification_says_so_and_names_the_flag_for_documents(llama, told):
    rows = [{"text": "sea", "label": "wet"}]
    assert trained(tunesmith.inspect(llama, rows)) == ["wet$"]
    found = tunesmith.inspect(llama, rows, **flags_in(told.text, "text_column"))
    assert found.examples == tunesmith.inspect(llama, [{"text": "sea"}]).examples


def test_a_corpus_that_files_its_articles_by_category_is_documents():
    assert meaning({"text": "T", "title": "Boats", "url": "a://b", "category": "sea"}) == "T"


@pytest.mark.parametrize(
    "mark", [{"weight": 0}, {"loss": False}, {"train": "false"}, {"loss_mask": 0}, {"mask": True}]
)
def test_a_turn_that_is_marked_as_not_to_be_learned_is_context(llama, mark):
    found = tunesmith.inspect(llama, [{"messages": [ASK, BAD | mark, ASK, GOOD]}])
    assert (trained(found), found.warnings) == (["good$"], [])


@pytest.mark.parametrize(
    "beside",
    [
        {"id": 7, "source": "wiki", "created_at": "2024-01-01", "lang": "en", "category": "sea"},
        {"url": "https://example.com/a.png", "Unnamed: 0": 3, "metadata": {"a": 1}},
        {"image": None, "images": [], "rejected": "", "notes": " "},
        {"text": "### Question: Q ### Answer: good"},
        {"label": True},
    ],
)
def test_metadata_and_empty_fields_raise_no_alarm(llama, beside):
    assert tunesmith.inspect(llama, [QA | beside]).warnings == []


def test_a_warning_reaches_the_terminal_the_json_the_page_and_the_report(
    llama, train, tmp_path, capsys
):
    path = tiny.write_rows(tmp_path / "d.jsonl", [row | {"hint": "H"} for row in tiny.questions(4)])
    named = ["--answer-column", "answer"]
    page = tmp_path / "data.html"
    assert main(["inspect", str(llama), str(path), *named, "--json", "--html", str(page)]) == 0
    out, terminal = capsys.readouterr()
    found = json.loads(out)
    assert {example["role"] for example in found["examples"]} == {"target"}
    report = train(rows=path, answer_column="answer", max_steps=1).path / "report.html"
    for text in (terminal, *found["warnings"], page.read_text(), report.read_text()):
        assert "fields not used: hint" in " ".join(text.split())
    assert len(found["warnings"]) == 1


def test_both_answers_of_a_pair_follow_the_tool_exchange_that_they_share(llama):
    call = turn("assistant", "", tool_calls=[{"name": "tide", "arguments": {}}])
    history = [ASK, call, turn("tool", "six")]
    alone = [{"messages": [ASK, call | {"weight": 0}, history[2], last]} for last in (GOOD, BAD)]
    expected = tunesmith.inspect(llama, alone, chat_template="builtin").examples
    rows = [
        {"messages": [*history, GOOD], "rejected_response": "bad"},
        {
            "chosen": json.dumps({"messages": [*history, GOOD]}),
            "rejected": json.dumps({"messages": [*history, BAD]}),
        },
    ]
    found = tunesmith.inspect(llama, rows, chat_template="builtin").examples
    assert [(e.ids, e.trained) for e in found] == [(e.ids, e.trained) for e in expected] * 2
