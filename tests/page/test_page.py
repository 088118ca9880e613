"""The page at `/`, in headless Chromium, on a real server that has an API key."""

import json
import re
import shutil

import httpx
import pytest

from tests.batches.client import connect, jsonl, start
from tests.data import GOLDEN
from tests.serving import serve

playwright = pytest.importorskip("playwright.sync_api")
expect = playwright.expect

CHROMIUM = shutil.which("chromium") or shutil.which("google-chrome")
pytestmark = pytest.mark.skipif(not CHROMIUM, reason="no Chromium on PATH")

KEY = "open-sesame"
MARKUP = "<img src=x onerror=alert(1)><b>&amp;"
PATIENCE_MS = 120_000


@pytest.fixture(scope="module")
def server():
    with serve("--api-key", KEY, "--served-model-name", MARKUP, "--dtype", "float32") as server:
        yield server


@pytest.fixture(scope="module")
def browser():
    expect.set_options(timeout=PATIENCE_MS)
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=CHROMIUM, args=["--disable-gpu"])


@pytest.fixture
def locked(browser, server):
    """Also fails the test on a script error, a breach of the CSP or a request sent elsewhere."""
    faults, urls = [], []
    with browser.new_context() as context:
        page = context.new_page()
        page.set_default_timeout(PATIENCE_MS)
        page.on("pageerror", faults.append)
        page.on("console", lambda note: "Failed to load" in note.text or faults.append(note.text))
        page.on("request", lambda request: urls.append(request.url))
        page.goto(server.url)
        yield page
        assert page.locator("img, b").count() == 0
    assert faults == []
    assert [url for url in urls if not url.startswith(server.url) or KEY in url] == []


def enter_key(page, key):
    page.locator("#key-text").fill(key)
    page.get_by_role("button", name="Connect").click()


@pytest.fixture
def page(locked):
    enter_key(locked, KEY)
    expect(locked.locator("#state")).to_have_text("ready")
    return locked


def ask(page, text):
    page.get_by_label("Message").fill(text)
    page.keyboard.press("Enter")


def test_the_page_is_open_and_all_that_it_shows_needs_the_key(server, locked):
    assert "default-src 'none'" in httpx.get(server.url).headers["content-security-policy"]
    assert httpx.get(f"{server.url}/page/__init__.py").status_code == 404
    enter_key(locked, "wrong")
    expect(locked.locator("#key")).to_contain_text("refused")
    expect(locked.locator("#model")).to_be_empty()
    enter_key(locked, KEY)
    expect(locked.locator("#model")).to_have_text(MARKUP)
    locked.reload()
    expect(locked.locator("#state")).to_have_text("ready")


def test_a_reply_streams_with_its_reasoning_folded_and_moves_the_charts(page):
    row = GOLDEN["math-0"]
    page.get_by_label("Temperature").fill("0")
    ask(page, row["request"]["messages"][-1]["content"])
    expect(page.locator(".footer")).to_contain_text(f"{len(row['output_token_ids'])} tokens")
    expect(page.locator(".content")).to_have_text(row["parsed"]["content"])
    expect(page.locator(".reasoning")).to_be_hidden()
    page.locator("summary").click()
    expect(page.locator(".reasoning")).to_be_visible()
    expect(page.locator(".reasoning")).to_have_text(row["parsed"]["reasoning_content"])

    expect(page.locator("#throughput .detail")).to_have_text(re.compile(r", [1-9].* in all"))
    for chart in ("throughput", "queue", "kv", "hits", "accept"):
        expect(page.locator(f"#{chart} .line")).to_have_attribute("d", re.compile(r"^M[\d.]+,\d"))

    with page.expect_request("**/chat/completions") as sent:
        ask(page, "Thanks")
    roles = [message["role"] for message in sent.value.post_data_json["messages"]]
    assert roles == ["user", "assistant", "user"]


def test_markup_stays_text_and_a_broken_stream_says_so(page):
    events = [
        {"choices": [{"delta": {"reasoning_content": MARKUP}}]},
        {"choices": [{"delta": {"content": MARKUP}}]},
        {"error": {"message": MARKUP}},
    ]
    body = ": keep-alive\n\n" + "".join(f"data: {json.dumps(event)}\n\n" for event in events)
    page.route("**/chat/completions", lambda route: route.fulfill(body=body))
    ask(page, MARKUP)
    for part in (".user", ".reasoning", ".content", ".footer.problem"):
        expect(page.locator(part)).to_have_text(MARKUP)


def test_stop_ends_a_reply_and_new_chat_clears_it(page):
    page.route("**/chat/completions", lambda route: None)  # never answered
    ask(page, "Hello")
    page.get_by_role("button", name="Stop").click()
    expect(page.locator(".footer")).to_have_text("Stopped")
    page.get_by_role("button", name="New chat").click()
    expect(page.locator(".turn")).to_have_count(0)


def test_batches_show_their_progress(server, page):
    quick = {"prompt": "def", "max_tokens": 2}
    endless = quick | {"max_tokens": 4000, "ignore_eos": True}
    with connect(server, KEY) as client:
        batch = start(client, jsonl([quick, quick, {}, endless]), metadata={"name": MARKUP})
        row = page.locator("#batches li")
        expect(row.locator(".counts")).to_have_text("2 of 4, 1 failed")
        expect(row.locator(".name")).to_have_text(MARKUP)
        expect(row.get_by_role("progressbar")).to_have_attribute("aria-valuenow", "75")
        client.batches.cancel(batch.id)
        expect(row.locator(".pill")).to_have_text("cancelled")


def test_a_lost_connection_shows_and_heals(page):
    page.context.set_offline(True)
    expect(page.locator("#state")).to_have_text("unreachable")
    page.context.set_offline(False)
    expect(page.locator("#state")).to_have_text("ready")
