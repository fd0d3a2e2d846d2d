"""Seeded changes to a model's files, and what must hold of loading them."""

import copy
import faulthandler
import math
import random
import sys
import time
from collections import Counter

import psutil

from forerun import LLM, ForerunError, SamplingParams
from fuzzing import SCALE

_MOST_SECONDS, _HUNG_SECONDS = 10, 300
_MOST_GROWTH = 300 << 20
_NUMBERS = [0, 1, -1, 2, 3, 31, 33, 255, 257, 1024, 4096, 2**16, 2**24, 2**31, 2**32, 2**63 - 1]
_ODD = [
    *(None, True, False, 0.5, -0.0, 1e-30, 1e30, 1e308, math.inf, math.nan, 2**64, 10**400),
    *("", " ", "1", "\0", "a\nb", "\ud800", "../x", "é" * 300, "{{", "{{ 1 / 0 }}", "{{ a.b.c }}"),
    *([], [[]], [None], [0], [-1, 2**40], [0.5], ["a"], [{}], {}, {"": None}, {"content": 1}),
]
_JUNK = [b"\xff" * 8, b"\0" * 8, b"\x09\0\0\0" * 4, b"\xff\xff\xff\x7f", b"\0\x7c", b"\x80\x7f"]


def odd_value(rng, old=None):
    if isinstance(old, int | float) and abs(old) < 1e30 and rng.random() < 0.6:
        return rng.choice([old + 1, old - 1, old * 2, old // 2, -old, *_NUMBERS])
    return copy.deepcopy(rng.choice(rng.choice([_NUMBERS, _ODD, _ODD])))


def change_tree(rng, tree, extras=None):
    """Changes one place in nested dicts and lists. `extras` are entries that may be added."""
    if extras and rng.random() < 0.4:
        key = rng.choice(list(extras))
        tree[key] = copy.deepcopy(extras[key])
        if rng.random() < 0.3:
            return
    elif not tree:
        return
    else:
        key = rng.choice(list(tree) if isinstance(tree, dict) else range(len(tree)))
    if isinstance(tree[key], dict | list) and tree[key] and rng.random() < 0.8:
        change_tree(rng, tree[key])
    elif rng.random() < 0.2:
        del tree[key]
    else:
        tree[key] = odd_value(rng, tree[key])


def change_bytes(rng, data, end):
    """Overwrites or removes a few bytes before `end`, or cuts the data short."""
    place, junk = rng.randrange(end), rng.choice([rng.randbytes(1), rng.choice(_JUNK)])
    before, after = data[:place], data[place + len(junk) :]
    return rng.choices([before + junk + after, before + after, before], [8, 1, 1])[0]


def fuzz(cases, write):
    """`write` makes one case's files from a generator, and returns the arguments of `LLM`."""
    outcomes = Counter()
    for seed in range(cases * SCALE):
        arguments = write(random.Random(seed))
        try:
            outcomes[_outcome(arguments)] += 1
        except BaseException as error:
            error.add_note(f"in the case with seed {seed}")
            raise
    print(dict(outcomes))
    assert outcomes.keys() == {"ran", "refused"}, "the changes are all harmless, or all fatal"


def _peak_bytes():
    if sys.platform == "win32":
        return psutil.Process().memory_info().peak_wset
    import resource

    unit = 1 if sys.platform == "darwin" else 1024
    return unit * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def _outcome(arguments):
    peak, started = _peak_bytes(), time.thread_time()
    faulthandler.dump_traceback_later(_HUNG_SECONDS, exit=True, file=sys.__stderr__)
    try:
        llm = LLM(**{"backend": "native", "draft": "none", "threads": 1} | arguments)
        assert llm.generate("Hi<|im_end|>", SamplingParams(max_tokens=3, seed=0)).token_ids
        outcome = "ran"
    except ForerunError:
        outcome = "refused"
    finally:
        faulthandler.cancel_dump_traceback_later()
    assert time.thread_time() - started < _MOST_SECONDS
    assert _peak_bytes() - peak < _MOST_GROWTH
    return outcome
