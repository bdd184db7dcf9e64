"""A real browser on the web page, and a line to the gateway that a test can hold up or cut."""

import contextlib
import socket
import socketserver
import threading

from playwright.sync_api import expect, sync_playwright
from processes import program
from servers import _serving

PATIENCE_MS = 60_000
"""Only a test that fails waits so long."""
EMPTY_THE_STORAGE = """() => new Promise((done) => {
    sessionStorage.clear();
    localStorage.clear();
    indexedDB.deleteDatabase("midspan").onsuccess = () => done();
})"""


@contextlib.contextmanager
def chromium():
    path = program("chromium", "chromium-browser", "google-chrome")
    expect.set_options(timeout=PATIENCE_MS)
    with sync_playwright() as playwright:
        # No name resolves, so it can reach only the address that it is given.
        rules = "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"
        yield playwright.chromium.launch(executable_path=path, args=[rules])


class Line:
    """A relay in front of the gateway. It stops a stream at a known word, so that no test races the model."""

    def __init__(self, gateway_port):
        self.url = ""
        self._gateway_port = gateway_port
        self._word = None
        self._is_released = threading.Event()
        self._is_cut = False
        self._sockets = set()

    @contextlib.contextmanager
    def serving(self):
        server = socketserver.ThreadingTCPServer(("127.0.0.1", 0), lambda browser, *_: self._relay(browser))
        with _serving(server) as port:
            self.url = f"http://127.0.0.1:{port}"
            yield self

    def hold_after(self, word):
        """The event with this word is the last that the browser gets, until `mend`."""
        self._is_released = threading.Event()
        self._word = word.encode()

    def cut(self):
        self._is_cut = True
        for one in list(self._sockets):
            _hang_up(one)

    def mend(self):
        self._is_cut = False
        self._word = None
        self._is_released.set()

    def _relay(self, browser):
        self._sockets.add(browser)
        if not self._is_cut:
            with socket.create_connection(("127.0.0.1", self._gateway_port)) as gateway:
                threading.Thread(target=self._pump, args=(browser, gateway, False), daemon=True).start()
                self._pump(gateway, browser, True)
        self._sockets.discard(browser)

    def _pump(self, source, sink, may_hold):
        with contextlib.suppress(OSError):
            while data := source.recv(1 << 20):
                word = self._word
                is_released = self._is_released
                if may_hold and word and word in data:
                    end = data.index(b"\n\n", data.index(word)) + 2
                    sink.sendall(data[:end])
                    is_released.wait()
                    data = data[end:]
                sink.sendall(data)
        _hang_up(sink)


def _hang_up(connection):
    with contextlib.suppress(OSError):
        connection.shutdown(socket.SHUT_RDWR)


class Tab:
    """What a person does at the page. All else is Playwright's own `Page`."""

    def __init__(self, page):
        self.page = page
        self.box = page.get_by_label("Message", exact=True)
        self.questions = page.locator(".user")
        self.answers = page.locator(".answer")
        self.notice = page.locator("#notice")
        self.state = page.locator("#state")
        self.chats = page.locator("#chat-list a")
        self.sent = []
        """The body of each chat completion."""
        self.asked = []
        """The address of each request."""
        self.faults = []
        """Exceptions, and breaches of the page's policy."""
        self._agrees = True
        page.set_default_timeout(PATIENCE_MS)
        page.on("request", self._note_request)
        page.on("pageerror", lambda error: self.faults.append(error))
        page.on("console", self._note_message)
        page.on("dialog", self._answer)

    def __getattr__(self, name):
        return getattr(self.page, name)

    def _note_request(self, request):
        self.asked.append(request.url)
        if request.url.endswith("/chat/completions"):
            self.sent.append(request.post_data_json)

    def _note_message(self, message):
        if "Content Security Policy" in message.text:
            self.faults.append(message.text)

    def _answer(self, dialog):
        if self._agrees:
            dialog.accept()
        else:
            dialog.dismiss()

    @contextlib.contextmanager
    def declining(self, question):
        """The page must ask this, and is told no. At other times it is told yes."""
        self._agrees = False
        try:
            with self.page.expect_event("dialog", lambda dialog: question in dialog.message):
                yield
        finally:
            self._agrees = True

    def start_afresh(self, origin):
        """It waits on a file of the same origin, so that the browser keeps the tab's process."""
        page = self.page
        page.unroute_all(behavior="ignoreErrors")
        page.goto(f"{origin}/page/icon.svg")
        page.evaluate(EMPTY_THE_STORAGE)
        page.set_viewport_size({"width": 1280, "height": 720})
        page.emulate_media(color_scheme="light")
        self.sent.clear()
        self.asked.clear()
        self.faults.clear()

    def button(self, name):
        return self.page.get_by_role("button", name=name, exact=True)

    def say(self, text):
        self.box.fill(text)
        self.box.press("Enter")

    def ask(self, text):
        """Returns when the answer has ended."""
        self.say(text)
        expect(self.box).to_have_value("")
        self.wait_for_answer()

    def wait_for_answer(self):
        expect(self.button("Regenerate")).to_be_visible()

    def give_key(self, key):
        self.page.get_by_label("API key").fill(key)
        self.page.keyboard.press("Enter")

    def attach(self, name, content):
        self.page.set_input_files("#files", {"name": name, "mimeType": "application/octet-stream", "buffer": content})

    def last_sent(self):
        return [message["content"] for message in self.sent[-1]["messages"]]
