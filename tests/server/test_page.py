"""The chat page in a real browser, against a real server."""

import json

import pytest
from playwright.sync_api import expect

import tunesmith

MARKUP = "<img src=x onerror=alert(1)><b>Aye</b>"


@pytest.fixture(scope="module")
def server(runs):
    with tunesmith.serve(runs, block=False, port=0, api_key="secret", max_length=120) as running:
        yield running


@pytest.fixture
def page(browser, server):
    """At a phone's width, and unlocked by keyboard. It may call nothing but its server."""
    page, mishaps = browser.new_page(viewport={"width": 360, "height": 640}), []
    page.on("request", lambda r: server.url in r.url or mishaps.append(r.url))
    for event in ("pageerror", "dialog"):
        page.on(event, lambda what: mishaps.append(what))
    page.goto(server.url)
    expect(page.get_by_label("API key")).to_be_focused()
    page.keyboard.type("secret\n")
    expect(page.get_by_label("Message")).to_be_focused()
    yield page
    page.close()
    assert not mishaps


def send(page, text):
    page.get_by_label("Message").focus()
    page.keyboard.type(f"{text}\n")
    expect(page.locator("section").last).to_have_attribute("aria-busy", "false", timeout=30_000)


def test_a_correction_is_shown_as_text_and_downloads_as_rows_that_train(
    page, server, connect, llama, tmp_path
):
    send(page, "Which sea?")
    asked = [{"role": "user", "content": "Which sea?"}]
    completions = connect(server, "secret").chat.completions
    replies = [
        completions.create(model=name, messages=asked).choices[0].message.content
        for name in (llama.name, "first")
    ]
    assert page.locator(".reply").all_text_contents() == replies

    page.get_by_role("button", name="Edit").first.press("Enter")
    page.keyboard.press("ControlOrMeta+a")
    page.keyboard.type(MARKUP)
    for key in ("Tab", "Enter"):
        page.keyboard.press(key)
    expect(page.locator(".reply").first).to_have_text(MARKUP)
    with page.expect_request("**/chat/completions") as request:
        send(page, "And?")
    assert request.value.post_data_json["messages"][1] == {"role": "assistant", "content": MARKUP}
    assert page.evaluate("document.documentElement.scrollWidth") <= 360

    page.get_by_role("button", name="New chat").press("Enter")
    for kind in ("chats", "pairs"):
        with page.expect_download() as download:
            page.get_by_role("button", name=f"Download {kind} (1)").press("Enter")
        download.value.save_as(file := tmp_path / f"{kind}.jsonl")
        roles = [example.role for example in tunesmith.inspect(llama, file).examples]
        assert roles == (["target"] if kind == "chats" else ["chosen", "rejected"])
    pair = json.loads(file.read_text("utf-8"))
    assert (pair["chosen"][0]["content"], pair["rejected"][0]["content"]) == (MARKUP, replies[0])


@pytest.fixture
def endings(page):
    """Each model says its name, and ends as this says. The tiny models never end a turn."""
    reasons = {"first": "stop", "second": "stop"}

    def stream(route):
        model = route.request.post_data_json["model"]
        choice = {"delta": {"content": model}, "finish_reason": reasons[model]}
        route.fulfill(body=f"data: {json.dumps({'choices': [choice]})}\n\n")

    page.route("**/chat/completions", stream)
    page.get_by_label("First model").select_option("second")
    return reasons


def pairs_of(page):
    with page.expect_download() as download:
        page.get_by_role("button", name="Download pairs").click()
    rows = map(json.loads, download.value.path().read_text().splitlines())
    return [(row["chosen"][0]["content"], row["rejected"][0]["content"]) for row in rows]


def test_the_better_reply_is_preferred_to_the_other_also_after_a_reload(page, endings):
    for new_chat in (True, False):
        send(page, "Who?")
        page.get_by_role("button", name="Better").first.press("Space")
        if new_chat:
            page.get_by_role("button", name="New chat").click()
    page.reload()
    expect(page.get_by_role("button", name="Better", pressed=True)).to_have_count(1)
    assert pairs_of(page) == [("second", "first")] * 2

    page.evaluate("() => { window.confirm = () => true }")
    page.get_by_role("button", name="Forget all").click()
    page.reload()
    expect(page.get_by_label("API key")).to_be_focused()
    expect(page.get_by_role("button", name="Download pairs (0)")).to_be_disabled()


def test_no_button_loses_or_reverses_a_correction(page, endings):
    send(page, "Who?")
    own, other = page.get_by_role("button", name="Better").all()
    page.get_by_role("button", name="Edit").first.click()
    page.get_by_label("Corrected reply").first.fill("Ida")
    for _ in ("with the editor open", "once it is saved"):
        own.click()
        expect(page.locator(".reply").first).to_be_visible()
        assert pairs_of(page) == [("Ida", "second")]
    other.click()
    assert pairs_of(page) == [("Ida", "second"), ("first", "second")]


def test_reasoning_is_shown_apart_and_stays_in_the_rows(page):
    deltas = [{"reasoning": MARKUP}, {"content": "Ida"}]
    chunks = [{"choices": [{"delta": delta, "finish_reason": "stop"}]} for delta in deltas]
    body = "".join(f"data: {json.dumps(chunk)}\n\n" for chunk in chunks)
    page.route("**/chat/completions", lambda route: route.fulfill(body=body))
    send(page, "Who?")
    expect(page.locator(".reasoning p").first).to_be_visible()
    assert page.locator(".reasoning p, .reply").all_text_contents() == [MARKUP, "Ida"] * 2
    page.get_by_role("button", name="Better").first.click()
    with page.expect_download() as download:
        page.get_by_role("button", name="Download chats").click()
    answer = json.loads(download.value.path().read_text())["messages"][-1]
    assert answer == {"role": "assistant", "content": "Ida", "reasoning_content": MARKUP}


def test_half_a_reply_is_in_no_pair(page, endings):
    endings["first"] = None
    send(page, "Who?")
    page.get_by_role("button", name="Better").first.click()
    expect(page.get_by_role("button", name="Download chats (1)")).to_be_enabled()
    expect(page.get_by_role("button", name="Download pairs (0)")).to_be_disabled()


def test_it_links_the_report_and_gives_a_refused_message_back(page):
    with page.expect_popup() as popup:
        page.get_by_role("link", name="Training report").click()
    expect(popup.value.locator("#verdict")).to_be_visible()
    send(page, "x " * 130)
    expect(page.get_by_role("alert")).to_contain_text("has room for 120")
    expect(page.get_by_label("Message")).to_have_value("x " * 130)
