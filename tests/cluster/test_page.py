"""The web page in a real browser, on a cluster whose split model recites markup and whose local model is brief."""

import contextlib
import hashlib
import json
import re
import signal
import urllib.error
import urllib.request
from pathlib import Path

import pytest
from browser import Line, Tab, chromium
from checkpoints import save_reciter
from documents import docx_of, pdf_of
from playwright.sync_api import expect
from processes import cluster, eventually
from servers import collector

from midspan import Client
from midspan.cli.keys import add_key
from midspan.services.gateway import page as page_package

pytestmark = pytest.mark.slow

KEY = "sesame"
LOCAL = "private"
LOCAL_CONTEXT = 512
THOUGHT = "Say <i>hello</i> back."
MARKUP = '<img src=x onerror="document.title=1"></p><script>document.title=2</script>'
CODE = "if ready:\n    print('<b>')\n"
PIECES = [
    "(first) **bold**\n    indented\n\n",
    f"{MARKUP}\n\ndata: [DONE]\n\n",
    "(middle)\n\n- one\n- two\n\n",
    f"```python\n{CODE}```\n\n",
    "| Item | Sum |\n|---|--:|\n| Rent | -12 |\n| =A1 | 3 |\n\n",
    "![chart](http://127.0.0.1:9/leak.png) [site](http://127.0.0.1:9/) [run](javascript:alert(1)) ",
    f"(last) {'wide' * 40}",
]
LOCAL_PIECES = ["(local)", " (and)", " (brief)"]
LANE_COLOURS = """() => {
    const canvas = document.getElementById("latest");
    const pixels = canvas.getContext("2d").getImageData(0, 0, canvas.width, canvas.height).data;
    const seen = new Set();
    for (let at = 0; at < pixels.length; at += 4) seen.add(pixels.slice(at, at + 3).join());
    return [...seen];
}"""
LINK_COLOUR = "232,160,19"
LIGHT_PAPER = "243,245,248"
DARK_PAPER = "20,23,28"
TO_THE_END = "scroller.scrollHeight - scroller.scrollTop - scroller.clientHeight"
STORED = """async () => {
    const store = await import("./page/scripts/store.js");
    const chats = await Promise.all((await store.list()).map(({ id }) => store.read(id)));
    return JSON.stringify([chats, { ...sessionStorage }, { ...localStorage }]);
}"""


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


@pytest.fixture(scope="module")
def running(browser, tmp_path_factory):
    folder = tmp_path_factory.mktemp("office")
    model = save_reciter(folder / "split", {"\n": ["<think>", THOUGHT, "</think>", *PIECES]})
    add_key(folder / "keys.json", "first", {})
    options = {
        "local_model": str(save_reciter(folder / "local", {"\n": LOCAL_PIECES})),
        "local_model_name": LOCAL,
        "local_kv_cache_tokens": LOCAL_CONTEXT,
        "served_model_name": "shared",
        "pseudonyms": "on",
        "speculate": "off",
        "rtt_ms": 20,
        "api_key": KEY,
        "keys_file": folder / "keys.json",
        "access_log": folder / "access.jsonl",
        "max_body_mb": 1,
        "jaeger_url": "http://127.0.0.1:9/jaeger/",
    }
    with collector() as (otlp, _), cluster(model, gateway=True, otlp_endpoint=otlp, **options) as running:
        yield running


@pytest.fixture(scope="module")
def line(running):
    with Line(running.settings.http_port).serving() as line:
        yield line


@pytest.fixture(scope="module")
def first_tab(browser):
    """The tests share it, since a new one takes a second to start."""
    profile = browser.new_context(permissions=["clipboard-read", "clipboard-write"])
    return Tab(profile.new_page())


@pytest.fixture
def open_tab(first_tab, line):
    """Whatever a test does, the page may not throw, break its policy or ask another origin for anything."""
    tabs = []

    def open_tab(url=line.url, key=KEY, context=None):
        tab = first_tab
        if tabs or context:
            tab = Tab((context or first_tab.context).new_page())
        tabs.append(tab)
        tab.goto(url)
        if key:
            tab.give_key(key)
            expect(tab.state).to_have_text("Ready")
        return tab

    yield open_tab
    line.mend()
    faults = [fault for tab in tabs for fault in tab.faults]
    asked = [url for tab in tabs for url in tab.asked]
    for tab in tabs[1:]:
        tab.close()
    first_tab.start_afresh(line.url)
    assert not faults
    assert [url for url in asked if not url.startswith((f"{line.url}/", "blob:"))] == []


@pytest.fixture
def tab(open_tab):
    return open_tab()


@contextlib.contextmanager
def frozen(process):
    process.send_signal(signal.SIGSTOP)
    try:
        yield
    finally:
        process.send_signal(signal.SIGCONT)


def choose_local(tab):
    tab.get_by_label("Model").select_option(LOCAL)


def expect_copy(tab, button, text):
    tab.button(button).click()
    eventually(lambda: tab.evaluate("navigator.clipboard.readText()") == text)


def click_word(tab, word):
    point = tab.locator("#cloud-text").evaluate(
        """(element, word) => {
            const node = [...element.childNodes].find((one) => one.data?.includes(word));
            const range = new Range();
            range.setStart(node, node.data.indexOf(word));
            range.setEnd(node, node.data.indexOf(word) + 1);
            const box = range.getBoundingClientRect();
            return [box.x + box.width / 2, box.y + box.height / 2];
        }""",
        word,
    )
    tab.mouse.click(*point)


def test_an_answer_is_rendered_beside_its_timeline_and_html_stays_text(tab, line):
    line.hold_after("hello")
    tab.say("<b>Hello</b>")
    expect(tab.locator(".thinking")).to_be_visible()
    line.mend()
    tab.wait_for_answer()
    expect(tab.locator(".thinking")).to_be_hidden()
    tab.get_by_text("Thinking", exact=True).click()
    assert tab.locator(".thinking").inner_text() == THOUGHT
    assert tab.questions.inner_text() == "<b>Hello</b>"

    answer = tab.answers
    assert answer.locator("strong").inner_text() == "bold"
    assert answer.locator("p").first.inner_text() == "(first) bold\n    indented"
    assert answer.locator("li").all_inner_texts() == ["one", "two"]
    assert answer.locator("td[align=right]").all_inner_texts() == ["-12", "3"]
    assert MARKUP in answer.inner_text()
    assert "[Image not loaded: chart http://127.0.0.1:9/leak.png]" in answer.inner_text()
    assert answer.locator("a").all_inner_texts() == ["site"]
    assert tab.locator("#log :is(img, script, b, i)").count() == 0
    assert tab.title() == "Midspan"
    assert "(last)" in tab.locator("#announcement").text_content()

    expect_copy(tab, "Copy code", CODE)
    expect_copy(tab, "Copy table", "Item\tSum\nRent\t-12\n'=A1\t3")
    tab.evaluate("navigator.clipboard.writeText = undefined")  # As on plain HTTP.
    expect_copy(tab, "Copy", "".join(PIECES))

    trace = re.compile(r"^http://127.0.0.1:9/jaeger/trace/[0-9a-f]{32}$")
    expect(tab.get_by_role("link", name="Open this answer's trace")).to_have_attribute("href", trace)
    assert 0 < float(tab.inner_text("#speed")) <= 50
    expect(tab.locator("#rtt")).to_have_text(re.compile(r"\d m?s"))
    assert tab.inner_text("#kv").endswith("%")
    assert re.search(r"edge .*\nlink \d.*\ncloud ", tab.inner_text("#shares"))
    assert {LINK_COLOUR, LIGHT_PAPER} <= set(tab.evaluate(LANE_COLOURS))

    line.cut()  # No status arrives to redraw the lanes by chance.
    tab.emulate_media(color_scheme="dark")
    tab.wait_for_function(f"() => ({LANE_COLOURS})().includes('{DARK_PAPER}')")
    assert LIGHT_PAPER not in tab.evaluate(LANE_COLOURS)

    for width in (390, 320):
        tab.set_viewport_size({"width": width, "height": 640})
        expect(tab.locator("#timeline")).to_be_hidden()
        assert tab.box.bounding_box()["width"] > 0.85 * width
        expect(tab.button("Send")).to_be_in_viewport(ratio=1)
        assert tab.evaluate("[document.documentElement, scroller].every((one) => one.scrollWidth <= one.clientWidth)")
    tab.button("Chats").click()
    tab.chats.click()
    expect(tab.box).to_be_visible()


def test_chats_the_draft_and_the_key_outlive_a_reload_and_back_until_they_are_deleted(tab):
    choose_local(tab)
    pasted = "    indented()\n\tmore()"
    tab.ask(f"\n{pasted}\n")
    assert tab.last_sent() == [pasted]
    assert tab.questions.inner_text() == pasted
    tab.box.fill("An unsent draft")
    tab.button("New chat").click()
    expect(tab.questions).to_have_count(0)
    tab.ask("Second matter")
    expect(tab.chats).to_have_text(["Second matter", "indented() more()"])

    tab.go_back()
    expect(tab.box).to_have_value("An unsent draft")
    tab.reload()
    expect(tab.state).to_have_text("Ready")
    expect(tab.answers).to_have_text("".join(LOCAL_PIECES))
    expect(tab.box).to_have_value("An unsent draft")
    assert KEY not in tab.evaluate("JSON.stringify(localStorage)")

    tab.button("Delete indented() more()").click()
    expect(tab.chats).to_have_text(["Second matter"])
    assert not re.search("indented|unsent", tab.evaluate(STORED))
    assert "Second matter" in tab.evaluate(STORED)
    tab.button("Delete all chats").click()
    expect(tab.chats).to_have_count(0)
    assert "Second matter" not in tab.evaluate(STORED)


def test_two_tabs_follow_each_other_and_keep_both_sides_of_a_conflict(tab, open_tab, line):
    choose_local(tab)
    tab.ask("Shared")
    eventually(lambda: '"ending":"finished"' in tab.evaluate(STORED))
    other = open_tab(tab.url)
    expect(other.questions).to_have_text(["Shared"])
    other.ask("Seen in both")
    expect(tab.answers).to_have_text(["".join(LOCAL_PIECES)] * 2)
    expect(tab.locator(".mark").last).to_be_hidden()

    other.get_by_label("Model").select_option("shared")
    tab.box.fill("Typing shows the page again")
    expect(tab.get_by_label("Model")).to_have_value(LOCAL)
    choose_local(other)

    held = []
    tab.route("**/chat/completions", lambda route: held.append(route))
    tab.say("From the first")
    expect(tab.button("Stop")).to_be_visible()
    other.ask("From the second")
    eventually(lambda: "From the second" in tab.evaluate(STORED) and held)
    held[0].continue_()
    expect(tab.notice).to_contain_text("Both are kept")
    expect(other.chats).to_have_text(["Shared (copy)", "Shared"])
    expect(other.questions.last).to_have_text("From the second")
    other.chats.first.click()
    expect(other.questions.last).to_have_text("From the first")

    tab.box.fill("A draft of a deleted chat")
    other.button("Delete Shared (copy)").click()
    expect(tab.questions).to_have_count(0)
    assert not re.search("From the first|A draft", tab.evaluate(STORED))


def test_a_full_store_is_reported_and_the_chat_is_saved_once_there_is_room(browser, open_tab, line):
    with browser.new_context() as context:
        tools = context.new_cdp_session(context.new_page())
        tools.send("Storage.overrideQuotaForOrigin", {"origin": line.url, "quotaSize": 1})
        tab = open_tab(context=context)
        choose_local(tab)
        tab.ask("Precious")
        expect(tab.locator("#unsaved")).to_contain_text("storage is full")
        with tab.expect_download() as download:
            tab.button("Download").click()
        assert f"Precious\n\n## {LOCAL}\n\n(local)" in Path(download.value.path()).read_text()
        tab.button("New chat").click()
        expect(tab.questions).to_have_count(0)
        tab.get_by_role("link", name="Not saved: Precious").click()
        expect(tab.questions).to_have_count(1)

        tools.send("Storage.overrideQuotaForOrigin", {"origin": line.url})
        tab.ask("More")
        expect(tab.locator("#unsaved")).to_be_hidden()
        assert "Precious" in tab.evaluate(STORED)


def test_chats_of_a_later_release_are_left_alone(tab):
    tab.evaluate("new Promise((done) => { indexedDB.open('midspan', 2).onsuccess = done; })")
    choose_local(tab)
    tab.ask("Hello")
    expect(tab.locator("#unsaved")).to_contain_text("A later release")
    assert tab.evaluate("indexedDB.databases()") == [{"name": "midspan", "version": 2}]


def test_the_view_follows_an_answer_unless_the_user_has_scrolled_up(tab, line):
    tab.set_viewport_size({"width": 900, "height": 500})
    tab.ask("Fill the chat")
    tab.evaluate("scroller.scrollTop = 0")
    line.hold_after("(middle)")
    tab.say("Two\nlines")
    expect(tab.answers.nth(1).get_by_text("two")).to_be_in_viewport()
    tab.wait_for_function(f"() => {TO_THE_END} < 2")

    tab.evaluate("scroller.scrollTop = 100")
    line.mend()
    tab.wait_for_answer()
    expect(tab.button("Go to the end")).to_be_visible()
    assert tab.evaluate("scroller.scrollTop") == 100
    tab.button("Go to the end").click()
    expect(tab.button("Regenerate")).to_be_in_viewport()


def test_a_double_click_asks_once_and_the_keyboard_sends_and_stops(tab, line):
    line.hold_after("(first)")
    tab.box.fill("Once")
    tab.button("Send").dblclick()
    expect(tab.answers).to_contain_text("(first)")
    line.mend()
    expect(tab.answers).to_contain_text("(last)")
    tab.wait_for_answer()
    assert len(tab.sent) == 1

    line.hold_after("(first)")
    tab.box.fill("Twice")
    tab.keyboard.press("Tab")
    tab.keyboard.press("Enter")
    expect(tab.answers.nth(1)).to_contain_text("(first)")
    tab.keyboard.press("Escape")
    expect(tab.locator(".mark").last).to_have_text("You stopped this answer.")
    line.mend()
    tab.ask("Thrice")
    assert tab.last_sent() == ["Once", "".join(PIECES), "Twice", PIECES[0], "Thrice"]


def test_a_prompt_shows_its_progress_and_stop_ends_the_job_and_gives_the_text_back(tab, running):
    with Client(running.settings.client_url) as client, frozen(running.processes["cloud"]):
        tab.say("A question that the cloud is slow to read")
        expect(tab.locator(".waiting")).to_have_text(re.compile(r"Reading the prompt: \d+ of \d\d tokens"))
        expect(tab.get_by_role("progressbar")).to_be_visible()
        assert client.status()["running"] == 1
        tab.button("Stop").click()
        eventually(lambda: not client.status()["running"])
    expect(tab.box).to_have_value("A question that the cloud is slow to read")
    expect(tab.questions).to_have_count(0)


def test_edit_and_regenerate_replace_what_follows(tab, line):
    choose_local(tab)
    answer = "".join(LOCAL_PIECES)
    for question in ("One", "Two", "Three"):
        tab.ask(question)
    tab.box.fill("Set aside")
    tab.button("Edit").nth(1).click()
    expect(tab.box).to_have_value("Two")
    expect(tab.locator("#editing")).to_contain_text("removes 1 later question")
    tab.say("Two, mended")
    expect(tab.box).to_have_value("Set aside")
    tab.wait_for_answer()
    expect(tab.questions).to_have_text(["One", "Two, mended"])

    line.cut()
    tab.button("Regenerate").click()
    expect(tab.notice).to_contain_text("cannot be reached")
    expect(tab.answers).to_have_text([answer, answer])
    line.mend()
    with tab.expect_response("**/chat/completions"):
        tab.button("Retry").click()
    tab.wait_for_answer()
    assert tab.last_sent() == ["One", answer, "Two, mended"]
    expect(tab.answers).to_have_text([answer, answer])


def test_the_end_of_the_context_is_marked_and_a_refused_message_stays_in_the_box(tab, running):
    body = json.dumps({"model": LOCAL, "messages": [{"role": "user", "content": "word"}]}).encode()
    counting = urllib.request.Request(f"{running.settings.http_url}/tokenize", body, {"x-api-key": KEY})
    with urllib.request.urlopen(counting) as reply:
        room = LOCAL_CONTEXT - json.load(reply)["count"]
    choose_local(tab)
    tab.ask("word" + " word" * (room - 2))
    expect(tab.locator(".mark")).to_contain_text("has filled the model's context. Start a new chat")
    tab.say("And then?")
    expect(tab.notice).to_contain_text("too long for the model. Shorten the message")
    expect(tab.notice).to_be_in_viewport(ratio=1)
    expect(tab.box).to_have_value("And then?")
    expect(tab.questions).to_have_count(1)


def test_a_server_that_is_down_is_told_in_plain_words_and_retry_mends_it(tab, line):
    proxy = {"status": 502, "content_type": "text/html", "body": "<h1>Bad Gateway</h1>"}
    tab.route("**/chat/completions", lambda route: route.fulfill(**proxy), times=1)
    tab.say("Hello")
    expect(tab.notice).to_contain_text("The server cannot be reached: something else answered in its place (HTTP 502).")
    expect(tab.box).to_have_value("Hello")

    line.hold_after("(middle)")
    tab.button("Retry").click()
    expect(tab.answers).to_contain_text("(middle)")
    line.cut()
    expect(tab.locator(".mark")).to_contain_text("This answer is incomplete. The connection to the server was lost.")
    expect(tab.state).to_have_text("The server cannot be reached.")
    line.mend()
    eventually(lambda: "was lost" in tab.evaluate(STORED))
    tab.reload()
    tab.button("Retry").click()
    expect(tab.answers).to_contain_text("(last)")
    expect(tab.locator(".mark")).to_be_hidden()
    assert tab.last_sent() == ["Hello"]


def test_a_frozen_gateway_is_not_called_ready_and_no_question_is_lost_to_it(browser, open_tab, running, line):
    with browser.new_context() as context:
        context.clock.install()
        tab = open_tab(context=context)

        def after_seconds(seconds, condition):
            eventually(lambda: context.clock.fast_forward(1000 * seconds) or condition())

        with frozen(running.processes["gateway"]):
            after_seconds(5, lambda: tab.state.inner_text() == "The server is not answering.")
            tab.say("Anyone there?")
            expect(tab.locator(".waiting")).to_contain_text("not answering")
            after_seconds(30, tab.notice.is_visible)
            expect(tab.box).to_have_value("Anyone there?")
        expect(tab.state).to_have_text("Ready")

        tab.route("**/chat/completions", lambda route: None)
        tab.button("Retry").click()
        expect(tab.box).to_have_value("")
        # A tab that crashes runs no script on its way out, and is restored with its storage as it was.
        stored = tab.evaluate("({ ...sessionStorage })")
        tab.goto(f"{line.url}/page/icon.svg")
        tab.evaluate("(stored) => { Object.assign(sessionStorage, stored); }", stored)
        tab.goto(line.url)
        expect(tab.box).to_have_value("Anyone there?")


def test_a_key_is_checked_and_is_remembered_only_on_request(open_tab):
    tab = open_tab(key=None)
    verdict = tab.locator("#key-verdict")
    expect(verdict).to_have_text("This server needs an API key.")
    tab.say("Hello")
    expect(tab.notice).to_contain_text("needs an API key")
    expect(tab.box).to_have_value("Hello")
    for wrong in ("wrong", "“wrong”", "wr“ong🙂"):
        with tab.expect_response(lambda response: "authorization" in response.request.headers) as checked:
            tab.give_key(wrong)
        assert checked.value.status == 401
        expect(verdict).to_have_text("The server checked this key and refused it.")
    tab.get_by_label("Remember it on this computer").check()
    tab.give_key(f" “{KEY}” ")
    expect(tab.state).to_have_text("Ready")
    expect(tab.notice).to_be_hidden()

    other = open_tab(key=None)
    expect(other.state).to_have_text("Ready")
    other.button("Forget the key").click()
    expect(other.state).to_have_text("Needs a key")
    assert KEY not in other.evaluate(STORED)
    expect(tab.state).to_have_text("Needs a key")


def test_the_preview_marks_pseudonyms_and_a_click_hides_one_more_word_for_the_whole_chat(tab):
    seen = tab.locator("#cloud-text")
    marks = seen.locator("mark")
    tab.get_by_text("What the cloud sees", exact=True).click()
    tab.box.fill("🙂 Ask Adaeze Okafor about the merger of 12 shops.")
    expect(marks).to_have_count(1)
    assert seen.inner_text() == f"🙂 Ask {marks.inner_text()} about the merger of 12 shops."
    assert "Okafor" not in seen.inner_text()
    expect(tab.locator("#cloud-note")).to_contain_text("The cloud can read all that is not marked")

    click_word(tab, "merger")
    expect(marks).to_have_count(2)
    assert "merger" not in seen.inner_text()
    click_word(tab, "12")
    expect(tab.notice).to_contain_text("cannot be hidden")
    tab.get_by_label("A word or phrase to hide").fill("12 shops")
    tab.keyboard.press("Enter")
    expect(seen).not_to_contain_text("shops")
    tab.button("Stop hiding 12 shops").click()
    expect(seen).to_contain_text("shops")

    tab.button("Send").click()
    tab.wait_for_answer()
    eventually(lambda: '"ending":"finished"' in tab.evaluate(STORED))
    tab.reload()
    tab.ask("And then?")
    assert [(body["hide"], body["pseudonyms"]) for body in tab.sent] == [(["merger"], True)] * 2


def test_documents_are_read_previewed_and_sent_and_an_unreadable_one_says_why(tab):
    tab.get_by_text("What the cloud sees", exact=True).click()
    chips = tab.locator("#attachments li")
    tab.attach("lease.pdf", pdf_of(["Call 020 7946 0958 about the lease.", ""]))
    expect(chips).to_contain_text(["lease.pdf, 2 pages"])
    expect(chips.locator("small")).to_have_count(1)
    tab.attach("terms.docx", docx_of(["The rent is due monthly."]))
    tab.attach("notes.txt", b"Left out")
    tab.button("Remove notes.txt").click()
    expect(tab.button("Remove terms.docx")).to_be_visible()
    tab.attach("scan.pdf", pdf_of([""]))
    expect(tab.notice).to_contain_text(re.compile(r"scan\.pdf.*no text"))
    tab.attach("huge.txt", b"x" * (1 << 20))
    expect(tab.notice).to_contain_text("huge.txt is not attached. It is over the limit of 0.75 MiB.")

    seen = tab.locator("#cloud-text")
    expect(seen).to_contain_text(re.compile(r"about the lease.*due monthly", re.DOTALL))
    assert "7946 0958" not in seen.inner_text()
    tab.ask("Sum them up")
    (content,) = tab.last_sent()
    assert re.search(r"7946 0958.*due monthly.*Sum them up$", content, re.DOTALL)
    assert "Left out" not in content
    expect(tab.locator(".document summary")).to_have_text(["lease.pdf, 2 pages", "terms.docx"])


def test_a_private_chat_reaches_the_cloud_only_when_the_user_agrees(tab):
    options = tab.get_by_label("Model").locator("option")
    expect(options).to_have_text(["shared, through the cloud", "private, on the premises"])
    choose_local(tab)
    expect(tab.locator("#cloud-summary")).to_have_text("Nothing: this model runs on the premises")
    tab.ask("Secret")
    expect(tab.answers).to_have_text("".join(LOCAL_PIECES))

    tab.get_by_label("Model").select_option("shared")
    with tab.declining("Send all of it through the cloud"):
        tab.say("More")
    expect(tab.box).to_have_value("More")
    tab.ask("More")
    assert [body["model"] for body in tab.sent] == [LOCAL, "shared"]


def test_a_key_is_offered_only_its_models_and_a_chat_never_falls_back_to_another(tab, running):
    choose_local(tab)
    tab.ask("Secret")
    tab.button("Forget the key").click()
    tab.give_key(add_key(running.settings.keys_file, "outsider", {"models": ["shared"]}))
    options = tab.get_by_label("Model").locator("option")
    expect(options).to_have_text(["shared, through the cloud", "private, not available"])
    tab.say("More")
    expect(tab.notice).to_contain_text("This chat's model is not available.")
    assert len(tab.sent) == 1


def test_without_pseudonyms_the_page_says_that_the_cloud_reads_everything(tab):
    """A second cluster would take too long to start, so the real status is changed on its way."""

    def without_pseudonyms(route):
        status = route.fetch().json()
        status["chat_models"][0]["pseudonyms"] = False
        route.fulfill(json=status)

    tab.get_by_text("What the cloud sees", exact=True).click()
    tab.get_by_label("A word or phrase to hide").fill("Okafor")
    tab.keyboard.press("Enter")
    tab.route("**/page/status", without_pseudonyms)
    expect(tab.locator("#cloud-summary")).to_have_text("Everything: pseudonyms are off")
    tab.box.fill("Ask Adaeze Okafor")
    expect(tab.locator("#cloud-text")).to_have_text("Ask Adaeze Okafor")
    expect(tab.button("Hide")).to_be_hidden()
    with tab.declining("would reach the cloud"):
        tab.button("Send").click()
    expect(tab.box).to_have_value("Ask Adaeze Okafor")
    assert not tab.sent


def test_the_policy_stops_markup_that_does_not_pass_the_sanitiser(open_tab):
    tab = open_tab(key=None)
    policy = tab.request.get(tab.url).headers["content-security-policy"]
    assert policy.startswith("default-src 'none'")
    assert not re.search(r"unsafe|\*|data:|http", policy)
    assert "TrustedHTML" in tab.evaluate("() => { try { log.innerHTML = '<b>' } catch (e) { return e.message } }")


def test_only_the_pages_own_files_are_served_and_loading_them_is_not_logged(running):
    def status_of(path, tag=""):
        request = urllib.request.Request(running.settings.http_url + path, headers={"if-none-match": tag})
        try:
            with urllib.request.urlopen(request):
                return 200
        except urllib.error.HTTPError as error:
            return error.code

    def logged():
        entries = map(json.loads, running.settings.access_log.read_text().splitlines())
        return [entry["status"] for entry in entries if entry["route"] == "/page/{file}"]

    with urllib.request.urlopen(f"{running.settings.http_url}/page/scripts/main.js") as script:
        assert status_of("/page/scripts/main.js", script.headers["etag"]) == 304
    assert [status_of(f"/page/{name}") for name in ("routes.py", "../service.py")] == [404, 404]
    eventually(lambda: logged().count(404) == 2)
    assert logged() == [404, 404]


def test_the_libraries_are_the_files_that_were_released():
    vendor = Path(page_package.__file__).parent / "vendor"
    sums = [f"{hashlib.sha256(file.read_bytes()).hexdigest()}  {file.name}" for file in sorted(vendor.glob("*.mjs"))]
    assert sums == (vendor / "SHA256SUMS").read_text().splitlines()
