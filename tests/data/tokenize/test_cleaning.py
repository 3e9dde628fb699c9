"""End tokens that were typed by hand."""

import pytest

import tunesmith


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
