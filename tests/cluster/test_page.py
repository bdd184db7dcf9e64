"""The web page in a real browser, on a model that recites markup."""

import re

import pytest
from checkpoints import save_reciter
from playwright.sync_api import expect, sync_playwright
from processes import cluster, eventually, program
from servers import collector

from midspan import Client

pytestmark = pytest.mark.slow

PIECES = ['<img src=x onerror="document.title=1">', "</p><script>document.title=2</script>", "\n\ndata: [DONE]\n\n"]
PIECES += [f"(word{number})" for number in range(20)]
THOUGHT = "Say <i>hello</i> back."
COLOURS = """() => {
    const canvas = document.getElementById("latest"), seen = new Set();
    const pixels = canvas.getContext("2d").getImageData(0, 0, canvas.width, canvas.height).data;
    for (let at = 0; at < pixels.length; at += 4) seen.add(pixels.slice(at, at + 3).join());
    return [...seen];
}"""


@pytest.fixture(scope="module")
def browser():
    path = program("chromium", "chromium-browser", "google-chrome")
    with sync_playwright() as playwright:
        # No name resolves, so it can reach only the address that it is given.
        yield playwright.chromium.launch(
            executable_path=path, args=["--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]
        )


@pytest.fixture(scope="module")
def settings(browser, tmp_path_factory):
    model = save_reciter(tmp_path_factory.mktemp("reciter"), {"\n": ["<think>", THOUGHT, "</think>", *PIECES]})
    options = {
        "gateway": True,
        "speculate": "off",
        "rtt_ms": 80,
        "api_key": "sesame",
        "jaeger_url": "http://127.0.0.1:9/jaeger/",
    }
    with collector() as (otlp, _), cluster(model, otlp_endpoint=otlp, **options) as running:
        yield running.settings


@pytest.fixture
def page(browser, settings):
    page, faults, asked = browser.new_page(), [], []
    page.on("pageerror", lambda error: faults.append(error))
    page.on("console", lambda message: "Content Security Policy" in message.text and faults.append(message.text))
    page.on("request", lambda request: asked.append(request.url))
    page.goto(settings.http_url)
    expect(page.locator("#state")).to_have_text("the API key is missing or wrong")
    page.get_by_label("API key").fill("sesame")
    expect(page.locator("#state")).to_have_text("ready")
    yield page
    assert not faults and all(url.startswith(settings.http_url) for url in asked)
    page.close()


def say(page, text):
    page.get_by_label("Message").fill(text)
    page.keyboard.press("Enter")


def test_an_answer_streams_as_text_beside_its_timeline(page):
    say(page, "<b>Hello</b>")
    expect(page.locator(".assistant")).to_contain_text("(word1)")
    expect(page.locator("#trace")).to_have_attribute(
        "href", re.compile(r"^http://127.0.0.1:9/jaeger/trace/[0-9a-f]{32}$")
    )
    assert page.locator("#log p").all_text_contents() == ["<b>Hello</b>", THOUGHT, "".join(PIECES)]
    expect(page.locator("#log details .thinking")).to_be_visible()
    assert page.title() == "Midspan" and page.locator("#log p *").count() == 0
    assert 0 < float(page.inner_text("#speed")) <= 12.5 and float(page.inner_text("#rtt").split()[0]) >= 75
    assert page.inner_text("#kv").endswith("%") and "232,160,19" in page.evaluate(COLOURS), "the link's colour"
    assert re.search(r"edge .*\nlink \d\.\d\d s .*\ncloud ", page.inner_text("#shares"))
    with page.expect_request("**/chat/completions") as second:
        say(page, "Again")
    assert [turn["content"] for turn in second.value.post_data_json["messages"]] == [
        "<b>Hello</b>",
        "".join(PIECES),
        "Again",
    ]


def test_stop_ends_the_job_and_a_refusal_is_shown(page, settings):
    say(page, "Hello")
    page.get_by_role("button", name="Stop").click()
    expect(page.get_by_role("button", name="Send")).to_be_visible()
    with Client(settings.client_url) as client:
        eventually(lambda: not client.status()["running"])
    assert "(word19)" not in page.inner_text("#log")
    page.get_by_role("button", name="New chat").click()
    say(page, "word " * 40000)
    expect(page.locator("#log .fault")).to_contain_text("leaves no room for an answer")
    assert page.locator("#log .user").count() == 1
