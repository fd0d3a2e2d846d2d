"""A chat template cannot take much time or memory."""

import os
import re
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from forerun.chat.templates import template_sandbox
from forerun.chat.templates.template import ChatTemplate
from forerun.errors import ModelError
from real_templates import conversation, encoder_of, encoder_with
from systems import not_on_windows

QUESTION = conversation("u")[0]
ECHO = "{{ messages[0].content }}"
LOOP = "{% for _ in range(99999) %}"


def failure(source):
    with pytest.raises(ModelError) as caught:
        ChatTemplate(source, "the model", {}).render(QUESTION)
    assert "\n" not in str(caught.value)
    return str(caught.value)


def repeated(first, step):
    return (
        f"{{% set n = namespace(a={first}) %}}"
        f"{{% for _ in range(99) %}}{{% set n.a = {step} %}}{{% endfor %}}{{{{ n.a }}}}"
    )


TIME, MEMORY = r"limit of \d\.\d s of processor time", r"limit of 1\.00 GB of memory"
if sys.platform != "linux":  # nothing refuses an allocation, and filling it takes time
    MEMORY += f"|{TIME}"


@pytest.mark.parametrize(
    ("source", "reason"),
    [
        (LOOP * 3 + "{% endfor %}" * 3, r"limit of 0\.4 s of processor time"),
        ("{% for _ in [1, 2] recursive %}{{ loop([1, 2]) if loop.depth < 60 }}{% endfor %}", TIME),
        ("{{ 9 ** (9 ** 99) }}", TIME),
        (repeated("3", "n.a * n.a"), TIME),
        # One native operation, which no signal interrupts.
        ("{{ ('a' * 9999999).strip('b' * 9999999 + 'a') }}", TIME),
        ("{{ 'a' * 999999999999 }}", MEMORY),
        ("{{ 'a' | center(999999999999) }}", MEMORY),
        (repeated("'aa'", "n.a.replace('a', n.a)"), MEMORY),
        ("{% set a = 'a' * 999999 %}" + LOOP + "{{ a }}{% endfor %}", r"2,0\d\d,\d+ characters"),
        ("{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}", "limit of recursion"),
        pytest.param("{{" + "(" * 999 + "1" + ")" * 999 + "}}", "limit of recursion", id="deep"),
        pytest.param("{{ 1 }}" * 30_000, "limit of 200,000 characters of source", id="long"),
        ("{{ '{a}'.format() }}", "KeyError"),
        ("{{ 3 | dictsort }}", "AttributeError"),
        ("{{ lipsum(99999999) }}", TIME),
        ("{{ cycler.__init__.__globals__ }}", "SecurityError"),
    ],
)
def test_each_failure_is_named_and_harms_no_other_template(source, reason):
    assert re.search(reason, failure(source))
    assert ChatTemplate(ECHO, "another", {}).render(QUESTION) == QUESTION[0]["content"]


@not_on_windows
def test_threads_and_forked_children_each_get_their_own_prompt():
    def echoes(number):
        return template.render([{"role": "user", "content": str(number)}]) == str(number)

    template = ChatTemplate(ECHO, "the model", {})
    assert echoes(-1)
    if not (child := os.fork()):
        os._exit(not all(map(echoes, range(200, 400))))
    with ThreadPoolExecutor(4) as threads:
        assert all(threads.map(echoes, range(200)))
    assert os.waitpid(child, 0)[1] == 0


@pytest.mark.parametrize("source", ["{% for %}", "{{ 9 ** 99999999 }}", "{{ raise_exception(1) }}"])
def test_a_bad_template_is_reported_on_use_and_not_in_warming_up(source):
    encoder = encoder_with(source)
    encoder.warm_up()
    with pytest.raises((ModelError, ValueError), match="the chat template"):
        encoder.encode(QUESTION)


def test_the_limits_grow_with_the_conversation():
    messages = conversation("ua" * 5000, lambda text: text * 40)[0]
    prompt = encoder_of("qwen3").template.render(messages)
    assert len(prompt) > template_sandbox.MAX_PROMPT
    assert prompt.count("<|im_end|>") == 10_000


def test_a_date_without_padding():
    template = ChatTemplate("{{ strftime_now('%-d %d %-m %m %%-d') }}", "the model", {})
    day, padded_day, month, padded_month, literal = template.render(QUESTION).split()
    assert (day, month, literal) == (padded_day.lstrip("0"), padded_month.lstrip("0"), "%-d")
