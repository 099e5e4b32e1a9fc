"""The dashboard, in a real Chromium that is driven through WebDriver."""

import json
import shlex
import shutil

import pytest
from harness import Stage, eventually, free_port
from service_api import complete, nats_fleet, register

MARKUP = "<img src=x onerror=document.title=1>"


class Browser:
    def __init__(self, stage, width=1360, height=900):
        port = free_port()
        self.driver = stage.start("chromedriver", f"--port={port}", port=port)
        flags = ["--headless", "--no-sandbox", "--disable-gpu", "--disable-dev-shm-usage", "--hide-scrollbars"]
        flags += [f"--window-size={width},{height}", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]
        wanted = {"goog:chromeOptions": {"args": flags}, "goog:loggingPrefs": {"browser": "ALL"}}
        session = self.driver.post("/session", {"capabilities": {"alwaysMatch": wanted}}, timeout=150).json["value"]
        self.path = f"/session/{session['sessionId']}"

    def call(self, command, body):
        reply = self.driver.post(self.path + command, body)
        assert reply.status == 200, reply.body
        return reply.json["value"]

    def open(self, url):
        self.call("/url", {"url": "about:blank"})
        self.errors()
        self.call("/url", {"url": url})

    def script(self, expression):
        return self.call("/execute/sync", {"script": f"return {expression}", "args": []})

    def texts(self, selector):
        """What the matching elements show. Hidden ones are left out."""
        shown = f"[...document.querySelectorAll({json.dumps(selector)})].filter(e => e.checkVisibility())"
        return self.script(f"{shown}.map(e => e.textContent)")

    def act(self, selector, action, **body):
        found = self.call("/element", {"using": "css selector", "value": selector})
        self.call(f"/element/{next(iter(found.values()))}/{action}", body)

    def use_scheme(self, scheme):
        features = [{"name": "prefers-color-scheme", "value": scheme}]
        self.call("/goog/cdp/execute", {"cmd": "Emulation.setEmulatedMedia", "params": {"features": features}})

    def use_width(self, width):
        """A width of 0 restores the window's own."""
        screen = {"width": width, "height": 0, "deviceScaleFactor": 0, "mobile": False}
        self.call("/goog/cdp/execute", {"cmd": "Emulation.setDeviceMetricsOverride", "params": screen})

    def errors(self):
        return [entry["message"] for entry in self.call("/se/log", {"type": "browser"}) if entry["level"] == "SEVERE"]

    def quit(self):
        self.driver.delete(self.path)


@pytest.fixture(scope="module")
def browser(tmp_path_factory):
    if not (shutil.which("chromedriver") and shutil.which("chromium")):
        pytest.skip("needs Debian's chromium and chromium-driver")
    stage = Stage(tmp_path_factory.mktemp("browser"))
    try:
        browser = Browser(stage)
        yield browser
        browser.quit()
    finally:
        stage.close()


def test_it_shows_a_live_fleet_and_keeps_users_text_as_text(stage, browser):
    nats = stage.nats()
    service = stage.serve("--nats", nats.url)
    flags = ("--nats", nats.url, "--no-delay", "--block-size", 16, "--cache-tokens", 256)
    stage.mock_engine(MARKUP, *flags, model="<b>m</b>")
    browser.open(service.url)
    eventually(lambda: browser.texts("#workers td")[:3] == [MARKUP, "<b>m</b>", "exact"])

    body = {"model": "<b>m</b>", "prompt": list(range(80)), "max_tokens": 1}
    for _ in range(2):
        assert service.post("/v1/completions", body, headers={"x-request-id": MARKUP}).status == 200
        eventually(
            lambda: service.post("/query", {"model_name": "<b>m</b>", "token_ids": body["prompt"]}).json["scores"]
        )
    eventually(lambda: browser.texts("#tiles .figure")[:2] == ["40.0%", "100%"])
    assert browser.texts("#decisions tbody tr:first-child td")[1:] == [
        *(MARKUP, MARKUP, "80", "64", "64", "0"),
        "The only worker in service",
    ]
    assert browser.texts("#split td:nth-child(2)")[0] == "40.0%"
    eventually(lambda: browser.texts("#workers td")[3] == "31%")
    eventually(lambda: browser.script("document.querySelector('#rates path').getAttribute('d')"))
    assert browser.texts("main img, main b") == [] and browser.errors() == []
    assert browser.script("performance.getEntriesByType('resource').every(e => e.name.startsWith(location.href))")

    backgrounds = []
    for scheme in ("dark", "light"):
        browser.use_scheme(scheme)
        backgrounds.append(browser.script("getComputedStyle(document.body).backgroundColor"))
    assert backgrounds[0] != backgrounds[1]

    service.kill()
    eventually(lambda: "does not answer" in browser.texts("#link")[0])


def test_it_asks_for_the_token_and_copes_with_200_workers(stage, browser):
    service = stage.serve(env={"KVATLAS_TOKEN": "open sesame"})
    for number in [*range(199), 2**64 - 1]:
        worker = {"instance_id": number, "model_name": "m", "url": "http://127.0.0.1:1"}
        assert service.post("/register", worker, headers={"Authorization": "Bearer open sesame"}).status == 201
    browser.open(service.url)
    eventually(lambda: browser.texts("#token"))
    browser.act("#token", "value", text="wrong\n")
    eventually(lambda: browser.texts("#sign-in-error") == ["The service refused that token."])
    assert browser.texts("main") == []
    browser.act("#token", "value", text="open sesame\n")
    eventually(lambda: len(browser.texts("#workers tbody tr")) == 200)

    # One fault of the whole fleet takes one line, with its remedy.
    lines = eventually(lambda: [line for line in browser.texts("#problems li") if line.startswith("no_feed")])
    assert len(lines) == 1 and "and 194 more" in lines[0] and "kvatlas relay" in lines[0]
    browser.act("#workers th:first-child button", "click")
    names = browser.texts("#workers td:first-child")
    assert names[:3] == ["0", "1", "2"] and names[-1] == str(2**64 - 1)
    browser.act("#filter", "value", text="198")
    assert browser.texts("#workers td:first-child") == ["198"] and browser.texts("#worker-count") == ["1 of 200"]


def test_an_empty_one_shows_the_commands_that_get_a_request_through(stage, browser):
    service, engine = stage.serve(), stage.mock_engine("w", "--no-delay")
    browser.open(service.url)
    commands = eventually(lambda: browser.texts("#start pre"))
    assert len(commands) == 2 and browser.texts("#start-base") == [service.url + "/v1"]
    for command, expected in zip(commands, (201, 200), strict=True):
        filled = command.replace("http://ENGINE:8000", engine.url).replace("ENGINE:5557", f"127.0.0.1:{free_port()}")
        words = shlex.split(filled.replace("MODEL", "m"))
        assert service.post(words[1].removeprefix(service.url), json.loads(words[-1])).status == expected
    eventually(lambda: not browser.texts("#start"))

    nats = stage.nats()
    browser.open(stage.serve("--nats", nats.url).url)
    assert eventually(lambda: browser.texts("#start-relay"))[0].startswith(f"kvatlas relay --nats {nats.url}")


def test_it_finds_requests_by_id_and_shows_failures_latencies_and_who_left(stage, browser):
    _, service, engines = nats_fleet(stage, "a", "b", flags=("--cache-tokens", 256))
    complete(service, [1] * 40, headers={"x-request-id": "fine & dandy"})
    too_long = {"model": "m", "prompt": [1] * 1000}
    assert service.post("/v1/completions", too_long, headers={"x-request-id": MARKUP}).status == 400
    assert engines[1].stop() == 0
    browser.open(service.url)
    eventually(lambda: browser.texts("#requests td:nth-child(3)") == ["failed, 400", "200"])
    assert browser.texts("#decisions tbody tr:first-child .badge") == ["failed"]
    assert browser.texts("#latencies td")[:3] == ["m", "2", "1"] and "50.0%" in browser.texts("#tiles .figure")
    eventually(lambda: browser.texts("#departures td")[::3] == ["b", "said goodbye"])
    assert "1 has left" in browser.texts("#tiles")[0]

    browser.act("#failed-only", "click")
    eventually(lambda: browser.texts("#requests td:nth-child(2)") == [MARKUP])
    browser.act("#failed-only", "click")
    browser.act("#search", "value", text="& dandy")
    eventually(lambda: browser.texts("#requests td:nth-child(2)") == ["fine & dandy"])
    assert browser.texts("#requests td:last-child") == ["40 tokens never seen"]
    assert browser.texts("main img") == [] and browser.errors() == []


def test_it_says_that_it_pauses_for_a_selection_and_goes_on_afterwards(stage, browser):
    service = stage.serve()
    register(service, "first")
    browser.open(service.url)
    eventually(lambda: browser.texts("#link") == ["Live"])
    browser.script("getSelection().selectAllChildren(document.querySelector('#workers td'))")
    register(service, "second")
    eventually(lambda: browser.texts("#link") == ["Paused while text is selected"])
    assert browser.script("getSelection().toString()") == "first" and browser.texts("#worker-count") == ["1"]
    browser.script("getSelection().removeAllRanges()")
    eventually(lambda: browser.texts("#link") == ["Live"] and browser.texts("#worker-count") == ["2"])


def test_it_calls_hits_that_no_engine_has_reported_predictions(stage, browser, fake):
    service = stage.serve()
    fake(service)
    for _ in range(2):
        complete(service, [1] * 161)
    browser.open(service.url)
    eventually(lambda: browser.texts("#tiles dt")[:1] == ["Predicted hit rate, 5 min"])
    assert "49.7% predicted" in browser.texts("#workers td") and browser.texts("#split td")[0] == "Predicted hit"
    assert "Predicted hit rate" in browser.texts("#rates-legend")[0]
    assert "hits_not_reported" in browser.texts("#problems .badge") and browser.errors() == []


def test_nothing_overflows_at_a_phones_width(stage, browser):
    # A table may be wider than the screen, if it scrolls inside its card.
    overflowing = """[...document.querySelectorAll('body *')]
        .filter(e => !e.closest('.scroll > table') && e.getBoundingClientRect().right >
            (e.parentElement.closest('.card')?.getBoundingClientRect().right ?? 360)).map(e => e.outerHTML)"""
    service = stage.serve()
    browser.use_width(360)
    try:
        browser.open(service.url)
        eventually(lambda: browser.texts("#start"))
        assert browser.script("innerWidth") == 360 and browser.script(overflowing) == []
        register(service, "w" * 200, url=stage.mock_engine("w", "--no-delay").url)
        register(service, "x" * 200, model_name="y" * 200, url=f"http://127.0.0.1:{free_port()}")
        complete(service, "hello", headers={"x-request-id": "r" * 200})
        eventually(lambda: browser.texts("#latencies") and len(browser.texts("#requests td")) > 1)
        assert browser.script(overflowing) == []
        service.kill()
        eventually(lambda: "does not answer" in browser.texts("#link")[0])
        assert browser.script(overflowing) == [] and browser.script("document.documentElement.scrollWidth") == 360
    finally:
        browser.use_width(0)
