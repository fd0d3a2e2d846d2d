"""The chat page, in headless Chromium."""

import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from serving import PARROT, serving

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
OFFLINE = ["--disable-background-networking", "--disable-component-update", "--disable-quic"]

pytestmark = pytest.mark.skipif(not CHROMIUM, reason="needs Chromium")


@pytest.fixture
def page():
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=CHROMIUM, args=OFFLINE)
        yield browser.new_page()
        browser.close()


def say(page, text):
    page.get_by_label("Message").fill(text)
    page.keyboard.press("Enter")
    expect(page.get_by_role("button", name="Send")).to_be_visible(timeout=30_000)
    return page.locator(".assistant").last


def test_a_conversation(page, roomy):
    text = "<img src=x onerror=alert(1)> añ 🦉 and again, and again, and again"
    requests, errors = [], []
    page.on("request", lambda request: requests.append(request))
    page.on("pageerror", lambda error: errors.append(error))
    with serving(roomy, "--draft-tokens", 4, program=PARROT, key="sesame") as server:
        page.goto(server.url)
        page.get_by_label("API key").fill("sesame")
        page.keyboard.press("Tab")
        expect(page.locator("#model")).to_have_text(str(roomy))

        answer = say(page, text)
        expect(answer).to_have_text(text)
        assert page.locator("img").count() == 0
        colours = {
            answer.locator(f"[data-origin={origin}]").first.evaluate(
                "token => getComputedStyle(token).backgroundColor"
            )
            for origin in ("target", "lookup")
        }
        assert len(colours) == 2
        assert float(page.get_by_label("Speed").inner_text().split()[0]) > 0

        page.get_by_role("switch").uncheck()
        answer = say(page, text)
        expect(answer).to_have_text(text)
        assert answer.locator("span:not([data-origin=target])").count() == 0
        assert len(requests[-1].post_data_json["messages"]) == 3

        page.get_by_role("button", name="New chat").click()
        say(page, "NaN")
        expect(page.locator(".error")).to_contain_text("not finite")
        assert len(requests[-1].post_data_json["messages"]) == 1
    assert all(request.url.startswith(server.url) for request in requests)
    assert not errors
