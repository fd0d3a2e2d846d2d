"""How a call begins in each notation, which tells it from prose that only mentions a marker."""

import re
from collections.abc import Collection

from forerun.chat.tools.call_syntax import TAGGED, XML, CallSyntax, to_json

FUNCTION = "<function="
LONGEST_OPENING = 160  # without its white space

_NAME = r"[\w.:/-]{0,128}"


def marked_opening(start: str, syntax: CallSyntax) -> CallSyntax | bool:
    """The syntax of the call that `start`, without white space, begins after a marker.

    False if it begins none, and True if that is too early to say.
    """
    if syntax.before_arguments or syntax.notation == "python":
        ends = ["("] if syntax.notation == "python" else [syntax.before_id, syntax.before_arguments]
        name = re.match(r"\[?" * (syntax.notation == "python") + _NAME, start)
        assert name
        return _among(start[name.end() :], dict.fromkeys(ends, syntax))
    if syntax.notation == "gemma":
        return _among(start, {"call:": syntax})
    as_json = TAGGED if syntax == XML else syntax  # models that know both mix them up
    openings = dict.fromkeys(['{"', '[{"', "[]"], as_json)
    return _among(start, openings | ({FUNCTION: XML} if syntax in (TAGGED, XML) else {}))


def unmarked_opening(start: str, syntax: CallSyntax, names: Collection[str]) -> CallSyntax | bool:
    """The same without a marker, where only the call of one of these tools counts."""
    if not syntax.opener:
        return _among(start, {"{": syntax})
    forms = {
        "xml": [FUNCTION + "%s>"],
        "gemma": ["call:%s{"],
        "python": ["[%s("],
        "harmony": [],
        "json": ['{"name":%s,"arguments"', '[{"name":%s,"arguments"'],
    }[syntax.notation]
    if syntax.before_arguments:
        forms = ["%s" + syntax.before_id, "%s" + syntax.before_arguments]
    spelt = map(to_json, names) if syntax.is_json and not syntax.before_arguments else names
    return _among(start, {form % name: syntax for name in spelt for form in forms})


def is_half_a_bare_call(body: str, names: Collection[str]) -> bool:
    """Tells a call without markers that a limit has cut from an answer in JSON."""
    openings = [f'{{"name":{to_json(name)}' for name in names] + ['{"type":"function"']
    start = "".join(body.split())
    return any(one.startswith(start) or start.startswith(one) for one in openings)


def _among(start: str, openings: dict[str, CallSyntax]) -> CallSyntax | bool:
    found = (syntax for opening, syntax in openings.items() if start.startswith(opening))
    return next(found, None) or any(opening.startswith(start) for opening in openings)
