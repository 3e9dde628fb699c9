import os
import shutil

import pytest
from playwright.sync_api import sync_playwright

QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-quic"]


@pytest.fixture(scope="module")
def browser():
    if not (path := os.environ.get("CHROMIUM") or shutil.which("chromium")):
        pytest.skip("no chromium on the PATH, and CHROMIUM names none")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=QUIET)


@pytest.fixture
def page(browser):
    """Offline. What it opens may ask for nothing more, and nothing may fail."""
    page, mishaps = browser.new_page(offline=True), []
    page.on("request", lambda request: request.is_navigation_request() or mishaps.append(request))
    page.on("console", lambda message: message.type == "error" and mishaps.append(message))
    for event in ("pageerror", "dialog"):
        page.on(event, lambda what: mishaps.append(what))
    yield page
    page.close()
    assert not mishaps
