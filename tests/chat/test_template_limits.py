"""A chat template cannot take much time or memory."""

import itertools
import re
import types

import pytest

from forerun.chat.templates import template_budget
from forerun.chat.templates.template import ChatTemplate
from forerun.errors import ModelError
from real_templates import conversation, encoder_of, encoder_with

QUESTION = conversation("u")[0]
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


@pytest.mark.parametrize(
    "source",
    [
        LOOP * 3 + "{% endfor %}" * 3,
        "{% set r = range(99999) %}" + "{% for _ in r if false %}{% endfor %}",
        "{% for _ in range(99999) %}{{ loop.length if false }}{% endfor %}",
        "{% macro f(n) %}{% if n %}{{ f(n - 1) ~ f(n - 1) }}{% endif %}{% endmacro %}{{ f(60) }}",
        "{% for _ in [1, 2] recursive %}{{ loop([1, 2]) if loop.depth < 60 }}{% endfor %}",
        "{{ range(99999) | select('in', [-1]) | list }}",
    ],
)
def test_the_limit_of_time(source, monkeypatch):
    clock = itertools.count(step=0.001).__next__
    scripted = types.SimpleNamespace(monotonic=clock, thread_time=clock)
    monkeypatch.setattr(template_budget, "time", scripted)
    assert "limit of 0.4 s of processor time" in failure(source)


@pytest.mark.parametrize(
    "source",
    [
        *(repeated("'a'", step) for step in ("n.a + n.a", "n.a ~ n.a", "[n.a, n.a]", "n.a * 2")),
        *(repeated("'a'", step) for step in ("dict(a=n.a, b=n.a)", "'%s%s' % (n.a, n.a)")),
        repeated("['a' * 9999]", "n.a + n.a"),
        repeated("'aa'", "n.a.replace('a', n.a)"),
        repeated("'aa'", "n.a | replace('a', n.a)"),
        repeated("'aaa'", "n.a.join(n.a)"),
        repeated("'aaa'", "n.a | join(n.a)"),
        "{% macro f() %}{{ f(varargs, varargs) }}{% endmacro %}{{ f() }}",
        "{% set a = 'a' * 999999 %}" + LOOP + "{{ a }}{% endfor %}",
        "{% set a = 'a' * 999999 %}{% set b %}" + LOOP + "{{ a }}{% endfor %}{% endset %}",
        *(
            "{{ " + expression.replace("N", "999999999999") + " }}"
            for expression in (
                *("'a' * N", "N * [1]", "'a' | center(N)", "'a'.zfill(N)", "'%Nd' % 1"),
                *("'%*d' % (N, 1)", "'{:N}'.format(1)", "'{:{}}'.format(1, N)", "1 | round(-N)"),
                *("'%Nd' | format(1)", "'a\\nb' | indent(N)", "[1] | tojson(indent=N)"),
                *(
                    "[1] | batch(N, 0) | list",
                    "('a' * 999999) | sort",
                    "'%((a))Ns' % {'(a)': 1}",
                    "'\\t'.expandtabs(tabsize=N)",
                ),
                "range(99999) | map('center', 99999) | list",
            )
        ),
    ],
)
def test_the_limit_of_size(source):
    assert re.search(r"limit of 2,0\d\d,\d+ characters", failure(source))


@pytest.mark.parametrize(
    ("source", "reason"),
    [
        ("{{ 9 ** (9 ** 99) }}", "limit of 4096 bits"),
        ("{% if 9 ** 999999999 %}{% endif %}", "limit of 4096 bits"),
        (repeated("3", "n.a * n.a"), "limit of 4096 bits"),
        ("{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}", "limit of recursion"),
        pytest.param("{{" + "(" * 999 + "1" + ")" * 999 + "}}", "limit of recursion", id="deep"),
        pytest.param("{{ 1 }}" * 30_000, "limit of 200,000 characters of source", id="long"),
        ("{{ '{a}'.format() }}", "KeyError"),
        ("{{ 3 | dictsort }}", "AttributeError"),
        ("{{ lipsum(99999999) }}", "'lipsum' is undefined"),
    ],
)
def test_other_failures_are_named(source, reason):
    assert reason in failure(source)


@pytest.mark.parametrize("source", ["{% for %}", "{{ 9 ** 999999 }}", "{{ raise_exception(1) }}"])
def test_a_bad_template_is_reported_on_use_and_not_in_warming_up(source):
    encoder = encoder_with(source)
    encoder.warm_up()
    with pytest.raises((ModelError, ValueError), match="the chat template"):
        encoder.encode(QUESTION)


def test_the_limits_grow_with_the_conversation():
    messages = conversation("ua" * 5000, lambda text: text * 40)[0]
    prompt = encoder_of("qwen3").template.render(messages)
    assert len(prompt) > template_budget.CHARACTERS
    assert prompt.count("<|im_end|>") == 10_000
