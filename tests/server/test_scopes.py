"""What one caller can learn of another's text from the caches."""

import contextlib
import http.client
import itertools
import json

import pytest

from forerun import SamplingParams
from loaded import Loaded
from serving import CHAT, COMPLETIONS, MESSAGES, PARROT, RESPONSES, serving, user

_numbers = itertools.count(1)
SESSION = "user_ab_account__session_{}-0000-0000-0000-000000000000".format


@pytest.fixture(scope="module")
def server(roomy):
    flags = "--api-key=ann", "--api-key=bob", "--draft=lookup", "--temperature=0"
    with serving(roomy, *flags, program=PARROT) as server:
        yield server


def cached(server, path, text, key="ann", address="127.0.0.1", headers=(), **fields):
    asked = {COMPLETIONS: {"prompt": text}, RESPONSES: {"input": text}}
    body = asked.get(path, {"messages": user(text)}) | {"max_tokens": 1, **fields}
    connection = http.client.HTTPConnection("127.0.0.1", server.port, source_address=(address, 0))
    with contextlib.closing(connection):
        connection.request("POST", path, json.dumps(body), {"x-api-key": key, **dict(headers)})
        usage = json.load(connection.getresponse())["usage"]
    details = usage.get("prompt_tokens_details") or usage.get("input_tokens_details")
    return details["cached_tokens"] if details else usage["cache_read_input_tokens"]


def forwarded(*addresses):
    return {"headers": {"X-Forwarded-For": ", ".join(addresses)}}


@pytest.mark.parametrize("path", [CHAT, COMPLETIONS, RESPONSES, MESSAGES])
@pytest.mark.parametrize(
    ("first", "second", "shares"),
    [
        ({}, {}, True),
        ({}, {"key": "bob"}, False),
        ({}, {"address": "127.0.0.2"}, False),
        (forwarded("10.0.0.1"), forwarded("10.0.0.2"), False),
        (forwarded("10.0.0.1:501"), forwarded("10.0.0.1:502"), True),
        ({"address": "127.0.0.2"}, forwarded("127.0.0.2"), False),
        ({"user": "a"}, {"user": "b"}, False),
        ({"safety_identifier": "a"}, {}, False),
        ({"metadata": {"user_id": "a"}}, {"metadata": {"user_id": "b"}}, False),
        (
            {"metadata": {"user_id": SESSION("1" * 8)}},
            {"metadata": {"user_id": SESSION("2" * 8)}},
            True,
        ),
        ({"prompt_cache_key": "a"}, {"prompt_cache_key": "b"}, True),
        ({"cache_salt": "s"}, {"cache_salt": "s", "key": "bob", "user": "b"}, True),
        ({"cache_salt": "s"}, {}, False),
        ({"cache_prompt": False}, {}, False),
        ({}, {"cache_prompt": False}, False),
    ],
)
def test_only_callers_of_one_scope_share_prompts(server, path, first, second, shares):
    text = f"{next(_numbers)} is my secret number, which nobody else may come to know."
    assert cached(server, path, text, **first) < 20
    assert (cached(server, path, text, **second) > 40) == shares


def test_each_key_is_taken_and_no_other(server):
    statuses = [
        server.fetch("/v1/models", headers={"x-api-key": key}).status
        for key in ("ann", "bob", "an")
    ]
    assert statuses == [200, 200, 401]


def test_only_callers_of_one_scope_share_answers(server):
    def is_guessed(key, **fields):
        body = {"messages": user("Hi"), "stream": True, "guided_regex": "(My secret is 4711|No)"}
        body |= {"user": "prober", "speculation": {"draft_tokens": 8, "origins": True}, **fields}
        return "shared-lookup" in server.fetch(CHAT, body, {"x-api-key": key}).text

    assert [is_guessed("ann", cache_prompt=False), is_guessed("ann")] == [False, False]
    assert [is_guessed("ann"), is_guessed("bob"), is_guessed("ann", cache_prompt=False)] == [
        True,
        False,
        False,
    ]


def test_a_response_that_refuses_caching_is_not_stored(server):
    body = {"input": "Hi", "cache_prompt": False}
    id = json.loads(server.fetch(RESPONSES, body, {"x-api-key": "ann"}).text)["id"]
    assert server.fetch(f"{RESPONSES}/{id}", headers={"x-api-key": "ann"}).status == 404


@pytest.mark.parametrize("family", ["llama", "lfm2"])
def test_nothing_of_a_request_that_refuses_caching_stays_in_memory(checkpoint_of, family):
    llm = Loaded(checkpoint_of(family), draft=checkpoint_of(family), draft_tokens=3)
    pools = [llm.target.kv.pool, *(one.kv.pool for one in llm.runtime.drafters.backends().values())]
    for keeps in (False, True):
        llm.generate(
            "Some words. " * 8, SamplingParams(max_tokens=40, ignore_eos=True, cache_prompt=keeps)
        )
        assert [bool(pool.idle) for pool in pools] == [keeps, keeps]
