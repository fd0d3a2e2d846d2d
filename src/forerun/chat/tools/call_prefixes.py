"""How a call begins in each notation, which tells it from prose that only mentions a marker."""

import re
from collections.abc import Collection

from forerun.chat.tools.call_syntax import TAGGED, XML, CallSyntax, to_json

XML_FUNCTION_OPENER = "<function="
MAX_PREFIX_LENGTH = 160  # characters, not counting white space

_NAME = r"[\w.:/-]{0,128}"


def match_marked_prefix(start: str, syntax: CallSyntax) -> CallSyntax | bool:
    """Returns the syntax of the call that `start`, the text after a marker, begins.

    `start` has no white space. Returns False if it begins no call, and True if it is too early to
    say.
    """
    if syntax.before_arguments or syntax.notation == "python":
        ends = ["("] if syntax.notation == "python" else [syntax.before_id, syntax.before_arguments]
        name = re.match(r"\[?" * (syntax.notation == "python") + _NAME, start)
        assert name
        return _match_prefixes(start[name.end() :], dict.fromkeys(ends, syntax))
    if syntax.notation == "gemma":
        return _match_prefixes(start, {"call:": syntax})
    as_json = TAGGED if syntax == XML else syntax  # models that know both mix them up
    prefixes = dict.fromkeys(['{"', '[{"', "[]"], as_json)
    return _match_prefixes(
        start, prefixes | ({XML_FUNCTION_OPENER: XML} if syntax in (TAGGED, XML) else {})
    )


def match_unmarked_prefix(
    start: str, syntax: CallSyntax, names: Collection[str]
) -> CallSyntax | bool:
    """Like `match_marked_prefix`, but without a marker, so only a call of one of `names` counts."""
    if not syntax.opener:
        return _match_prefixes(start, {"{": syntax})
    forms = {
        "xml": [XML_FUNCTION_OPENER + "%s>"],
        "gemma": ["call:%s{"],
        "python": ["[%s("],
        "harmony": [],
        "json": ['{"name":%s,"arguments"', '[{"name":%s,"arguments"'],
    }[syntax.notation]
    if syntax.before_arguments:
        forms = ["%s" + syntax.before_id, "%s" + syntax.before_arguments]
    spelt = map(to_json, names) if syntax.is_json and not syntax.before_arguments else names
    return _match_prefixes(start, {form % name: syntax for name in spelt for form in forms})


def is_truncated_bare_call(body: str, names: Collection[str]) -> bool:
    """Whether `body` is a call without markers that a limit cut off, and not an answer in JSON."""
    prefixes = [f'{{"name":{to_json(name)}' for name in names] + ['{"type":"function"']
    start = "".join(body.split())
    return any(prefix.startswith(start) or start.startswith(prefix) for prefix in prefixes)


def _match_prefixes(start: str, prefixes: dict[str, CallSyntax]) -> CallSyntax | bool:
    found = (syntax for prefix, syntax in prefixes.items() if start.startswith(prefix))
    return next(found, None) or any(prefix.startswith(start) for prefix in prefixes)
