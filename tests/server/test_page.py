"""The chat page, in headless Chromium."""

import itertools
import random
import re
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from checkpoints import TEMPLATE
from serving import PARROT, serving, user
from waiting import until

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
OFFLINE = ["--disable-background-networking", "--disable-component-update", "--disable-quic"]

pytestmark = pytest.mark.skipif(not CHROMIUM, reason="needs Chromium")


MARKDOWN = """# Title

**Bold** and *slanted* `a<b` snake_case_name, 2 * 3 * 4 and [a link](https://example.org/a_(b)).
![x](https://example.org/x.png) [no](javascript:alert(1)) <img src=x onerror=alert(1)>

1. One
   - Inner
2. Two

| a | b |
|---|---|
| 1 | 2 |

```python
if a < b:
    print("**x**")
```"""
LONG = "and again, " * 6 + "añ 🦉"


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=CHROMIUM, args=OFFLINE)
        yield browser
        browser.close()


@pytest.fixture(scope="module")
def server(roomy):
    flags = ["--draft-tokens", 4, "--context", 1024, "--chat-template", TEMPLATE + "{# <think> #}"]
    with serving(roomy, *flags, program=PARROT) as server:
        yield server


@pytest.fixture
def page(browser, server):
    """It notes the bodies that it sends, and may have no error and ask no other site."""
    with browser.new_context(permissions=["clipboard-read", "clipboard-write"]) as context:
        page, requests, errors = context.new_page(), [], []
        page.on("request", lambda request: requests.append(request))
        page.on("pageerror", lambda error: errors.append(error))
        page.bodies = lambda: [one.post_data_json for one in requests if one.method == "POST"]
        page.goto(server.url)
        yield page
    assert all(request.url.startswith("http://127.0.0.1:") for request in requests)
    assert not errors


def say(page, text):
    page.get_by_label("Message").fill(text)
    page.keyboard.press("Enter")
    expect(page.get_by_role("button", name="Stop")).to_be_hidden(timeout=30_000)
    return page.locator(".assistant").last


def colour(element):
    return element.first.evaluate("token => getComputedStyle(token).backgroundColor")


def test_each_answer_is_compared_and_the_drafters_never_see_it_first(page):
    for speculating in (True, False):
        page.get_by_role("switch").set_checked(speculating)
        answer = say(page, LONG)
        expect(answer).to_have_text(LONG)
        shown = re.compile(
            r"[\d.]+× the speed: .* with speculation, .* without. The text is identical."
        )
        expect(page.locator(".comparison").last).to_have_text(shown)
        assert bool(answer.locator("span:not([data-origin=target])").count()) == speculating
    assert float(page.get_by_label("Speed").inner_text().split()[0]) > 0
    bodies = page.bodies()
    assert [one["speculation"]["draft_tokens"] for one in bodies] == ["auto", 0, 0, "auto"]
    assert [len(one["messages"]) for one in bodies] == [1, 1, 3, 3]
    assert [one["cache_salt"] == bodies[0]["cache_salt"] for one in bodies] == [True] * 3 + [False]


def test_a_text_that_differs_is_said_to(page):
    page.get_by_label("Compare each answer").uncheck()
    say(page, LONG)
    other = {"messages": user("Something else")}
    page.route(
        "**/completions",
        lambda route: route.continue_(post_data=route.request.post_data_json | other),
    )
    page.get_by_role("button", name="Compare without").click()
    expect(page.locator(".comparison")).to_contain_text("The texts differ.")


def test_a_chat_outlasts_a_reload_and_new_chat_can_be_undone(page):
    answer = say(page, LONG)
    guessed = colour(answer.locator("[data-origin=lookup]"))
    assert guessed != colour(answer.locator("[data-origin=target]"))
    page.get_by_label("Message").fill("Half a thou")
    page.reload()
    expect(answer).to_have_text(LONG)
    expect(page.get_by_label("Message")).to_have_value("Half a thou")
    assert colour(answer.locator("[data-origin=lookup]")) == guessed
    page.get_by_role("button", name="New chat").click()
    expect(answer).to_have_count(0)
    page.reload()
    page.get_by_role("button", name="Undo").click()
    say(page, "More")
    assert [one["content"] for one in page.bodies()[-1]["messages"]] == [LONG, LONG, "More"]


def test_markdown_is_rendered_and_text_stays_text(page):
    answer = say(page, MARKDOWN)
    expect(answer.locator("pre")).to_contain_text("**x**")
    shown = {
        tag: answer.locator(tag).all_inner_texts()
        for tag in ("h2", "strong", "em", "ol ul li", "td")
    }
    assert shown == {
        "h2": ["Title"],
        "strong": ["Bold"],
        "em": ["slanted"],
        "ol ul li": ["Inner"],
        "td": ["1", "2"],
    }
    links = [link.get_attribute("href") for link in answer.locator("a").all()]
    assert links == ["https://example.org/a_(b)", "https://example.org/x.png"]
    expect(answer).to_contain_text("[no](javascript:alert(1)) <img src=x onerror=alert(1)>")
    assert (page.locator("img").count(), page.locator(".user").inner_text()) == (0, MARKDOWN)
    answer.get_by_role("button", name="Copy").click()
    assert page.evaluate("navigator.clipboard.readText()") == 'if a < b:\n    print("**x**")'


def rendered(page, text, selector):
    render = """([text, selector]) => {
        const box = document.createElement("div");
        markdown(box, text, painter([[text, "target"]], []));
        return [...box.querySelectorAll(selector)].map((one) => one.textContent);
    }"""
    return page.evaluate(render, [text, selector])


def test_what_only_looks_like_markup_is_shown_as_written(page):
    for text in (
        "(a**2 + b**2)**0.5",
        "2*3*4 and f(x)*g(x)*[1]",
        r"C:\Users\_me\.ssh and \\server\share\*.txt, in C:\temp" + "\\\nthen",
        "__init__.py, _private and private_",
        "src/*.py, tests/*.py and **/*.md",
        r"\(x\) and \[y\] and \*z\*",
        "&amp; &#65; <b>x</b> <!-- y -->",
        "5~10 or 20~30",
        "[1]: https://example.org",
    ):
        assert rendered(page, text, "p") == [text]
    fenced = "1. Run:\n   ```make\n   all:\n   \techo **a** | b\n\n   x\n   ```\n- ```\n  c\n  ```"
    assert rendered(page, fenced, "li pre") == ["all:\n\techo **a** | b\n\nx", "c"]
    table = "| a | b |\n|-|-|\n| `x | y` | p \\| q |"
    assert rendered(page, table, "td") == ["x | y", "p | q"]
    assert rendered(page, table + " surplus |", "p") == [table + " surplus |"]
    assert rendered(page, "这是**重点**内容, **a:** b", "strong") == ["重点", "a:"]


def test_each_character_has_its_own_tokens_colour(page):
    render = r"""() => {
        const box = document.createElement("div");
        const pieces = ["```py\n", "py", "\n```\n1. ", "1"]
            .map((text, place) => [text, place % 2 ? "lookup" : "target"]);
        markdown(box, textOf(pieces), painter(pieces, []));
        return [...box.querySelectorAll("[data-origin=lookup]")]
            .map((one) => one.parentNode.tagName + one.textContent);
    }"""
    assert page.evaluate(render) == ["CODEpy", "P1"]


def answer_with(page, event):
    """Sends a message, whose stream gives this event and then stays open."""
    page.evaluate(
        """(event) => {
            const body = new ReadableStream({start(stream) { window.stream = stream; }});
            stream.enqueue(new TextEncoder().encode(`data: ${JSON.stringify(event)}\\n\\n`));
            const real = fetch;
            fetch = async (path, options) =>
                options.body ? new Response(body) : real(path, options);
        }""",
        event,
    )
    page.get_by_label("Message").fill("Hello")
    page.keyboard.press("Enter")


def test_an_unfinished_answer_can_be_copied_and_a_dead_server_did_not_stop_it(page):
    answer_with(page, {"choices": [{"delta": {"content": "**So** far"}, "origin": "target"}]})
    page.get_by_role("button", name="Copy answer").click()
    assert page.evaluate("navigator.clipboard.readText()") == "**So** far"
    page.evaluate("stream.error(new TypeError())")
    expect(page.locator(".note")).to_contain_text("Cut off by the server.")


def test_a_slow_prompt_and_a_loading_model_show_a_bar(page):
    progress = {"total": 9000, "cache": 1000, "processed": 3000, "time_ms": 10_000}
    answer_with(page, {"choices": [{"delta": {}}], "prompt_progress": progress})
    expect(page.locator(".note")).to_contain_text("Reading 9000 tokens, about 30 s left")
    expect(page.get_by_label("Reading the prompt")).to_have_js_property("value", 1 / 3)
    shares = itertools.count(0.125, 0.125)
    loading = {"error": {"message": "the model is still loading", "code": "loading"}}
    page.route(
        "**/v1/models",
        lambda route: route.fulfill(
            status=503, json=loading, headers={"X-Forerun-Progress": str(next(shares))}
        ),
    )
    expect(page.get_by_role("alert")).to_contain_text(re.compile("loading, about"), timeout=30_000)
    expect(page.get_by_label("Loading the model")).to_be_visible()


def test_the_page_follows_a_restart_and_claims_no_drafter_that_it_lacks(page, roomy):
    with serving(roomy, "--served-model-name", "first", program=PARROT) as server:
        page.goto(server.url)
        expect(page.locator("#model")).to_have_text("first")
    expect(page.get_by_role("alert")).to_contain_text("cannot be reached", timeout=30_000)
    loading = {"error": {"message": "the model is still loading", "code": "loading"}}
    page.route("**/v1/models", lambda route: route.fulfill(status=503, json=loading))
    expect(page.get_by_role("alert")).to_contain_text("still loading", timeout=30_000)
    page.unroute("**/v1/models")
    flags = ["--served-model-name", "second", "--draft", "none", "--port", server.port]
    with serving(roomy, *flags, program=PARROT):
        expect(page.locator("#model")).to_have_text("second", timeout=30_000)
        expect(page.get_by_role("alert")).to_be_hidden()
        expect(page.get_by_text("no drafter")).to_be_visible()
        say(page, LONG)
        assert "peculation" not in page.inner_text("body").replace("speculation off", "")
        assert len(page.bodies()) == 1


def test_a_gain_that_misleads_is_explained(page):
    comparison = page.locator(".comparison").last
    say(page, LONG)
    expect(comparison).to_have_text(re.compile(r"identical\.$"))
    say(page, LONG)
    expect(comparison).to_contain_text("repeats an earlier answer")

    def crowded(route):
        body = route.request.post_data_json | {"n": 2}
        events = route.fetch(post_data=body).text().split("\n\n")
        route.fulfill(body="\n\n".join(one for one in events if '"index":1' not in one))

    page.route("**/completions", crowded, times=1)
    say(page, "Something else")
    expect(comparison).to_contain_text("Other requests shared the server")


def test_a_phone_gives_the_chat_most_of_its_screen_and_explains_the_colours(page):
    page.set_viewport_size({"width": 390, "height": 664})
    say(page, LONG)
    page.get_by_role("button", name="New chat").click()
    say(page, LONG)
    expect(page.locator("#legend")).to_contain_text(re.compile("Guessed by:.*lookup"))
    assert page.locator("#chat").bounding_box()["height"] > 0.7 * 664
    assert page.evaluate("document.documentElement.scrollWidth") == 390


def test_no_markdown_loses_a_word_or_fails(page):
    parts = [*"`*_|->#[]()\\\n\n  ", "```\n", "**", "1. ", "- ", "|-|\n", "é", "é"]
    texts = ["".join(random.Random(seed).choices(parts, k=40)) for seed in range(1500)]
    texts += [">" * 5000, "- " * 5000 + "é", "*é" * 5000, "`" * 5000, "[" * 5000]
    render = """texts => texts.map((text) => {
        const box = document.createElement("div");
        markdown(box, text, painter([[text, "target"]], []));
        return box.textContent.split("é").length - 1;
    })"""
    assert page.evaluate(render, texts) == [text.count("é") for text in texts]


def test_reasoning_folds_away(page):
    expect(say(page, "<think>Hm.</think>Yes.")).to_have_text("Yes.")
    expect(page.locator(".thought")).to_be_hidden()
    page.get_by_text("Reasoning", exact=True).click()
    expect(page.locator(".thought")).to_be_visible()
    expect(page.locator(".thought")).to_have_text("Hm.")


def test_a_double_click_and_a_space_stop_nothing_but_stop_does(page):
    held = []
    page.route("**/completions", lambda route: held.append(route), times=2)
    page.get_by_label("Compare each answer").uncheck()
    page.get_by_label("Message").fill("Hello")
    page.get_by_role("button", name="Send").dblclick()
    page.keyboard.type("a b")
    expect(page.get_by_label("Message")).to_have_value("a b")
    held.pop().continue_()
    expect(page.locator(".assistant")).to_have_text("Hello")
    expect(page.get_by_role("button", name="Stop")).to_be_hidden()
    page.get_by_role("button", name="Send").click()
    page.get_by_role("button", name="Stop").click()
    expect(page.get_by_label("Message")).to_have_value("a b")
    expect(page.locator(".user")).to_have_count(1)


def test_the_advice_for_a_full_context(page):
    say(page, "x" * 1100)
    expect(page.get_by_role("alert")).to_contain_text("Shorten it")
    say(page, "x" * 600)
    expect(page.locator(".note")).to_contain_text("The context is full. Press New chat")
    say(page, "More")
    expect(page.get_by_role("alert")).to_contain_text("1024 tokens. Press New chat")
    expect(page.get_by_label("Message")).to_have_value("More")


def test_a_wrong_key_a_failed_answer_and_a_stopped_server(page, roomy):
    alert = page.get_by_role("alert")
    with serving(roomy, program=PARROT, key="sesame") as server:
        page.goto(server.url)
        expect(alert).to_contain_text("needs its API key")
        for key, said in (
            ("barley", "is wrong"),
            ("sesame", "^$"),
            ("añ🦉", "is wrong"),
            ("sesame", "^$"),
        ):
            page.get_by_label("API key").fill(key)
            page.keyboard.press("Tab")
            expect(page.locator("#problem")).to_have_text(re.compile(said))
        expect(page.locator("#model")).to_have_text(str(roomy))
        say(page, "NaN")
        expect(alert).to_contain_text("not finite")
    say(page, "Hello")
    expect(alert).to_contain_text("cannot be reached")
    expect(page.get_by_label("Message")).to_have_value("Hello")


def test_the_page_offers_the_models_that_chat(browser, roomy, coder, embedder):
    with serving(
        roomy, "-m", embedder, "-m", coder, "--max-tokens", 4, "--draft", "none"
    ) as server:
        page = browser.new_page()
        page.goto(server.url)
        expect(page.locator("#choice option")).to_have_text([str(roomy), str(coder)])
        page.select_option("#choice", str(coder))
        page.reload()
        expect(page.locator("#choice")).to_have_value(str(coder))
        page.fill("#prompt", "Hi")
        page.click("#send")
        until(lambda: f"completions {coder}: read" in server.log)
        page.close()
