"""The dashboard, in a real Chromium that is driven through WebDriver."""

import json
import shutil

import pytest
from harness import Stage, eventually, free_port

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
    assert browser.script("performance.getEntriesByType('resource').every(e => e.name.endsWith('/status'))")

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
