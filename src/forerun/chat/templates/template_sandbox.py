"""Jinja's sandbox, set up as transformers sets it up, and held to a budget of time and size.

Python cannot stop an operation midway. So every value stays within the limit of size, which keeps
each operation short; one that could multiply a size is judged beforehand; and the clock is read
between operations.
"""

import functools
import json
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextvars import ContextVar
from datetime import datetime
from types import GeneratorType
from typing import Any, ClassVar, NoReturn

from jinja2 import nodes
from jinja2.ext import Extension
from jinja2.parser import Parser
from jinja2.runtime import Context
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.utils import Namespace
from jinja2.visitor import NodeTransformer

from forerun.chat.templates.template_budget import CONTAINERS, ITEM, Budget, OverLimit
from forerun.errors import InputError

LONGEST_SOURCE = 200_000
_SHORT = 10_000

# Unset while compiling: a filter then fails, so Jinja leaves it for later and folds no constant.
_budget: ContextVar[Budget] = ContextVar("budget")

# Filters and methods, by how they can be much dearer than their arguments are long.
_PADDING = {"center", "ljust", "rjust", "zfill", "to_bytes", "batch", "slice"}
_SLOW = {"pprint", "striptags", "sum", "urlize", "wordwrap", "round", "encode", "decode"}
_SEARCHING = {"trim", "strip", "lstrip", "rstrip", "rfind", "rindex", "rsplit", "rpartition"}
_MULTIPLYING = {"replace", "join", "format", "indent", "expandtabs", "translate", "fromkeys"}
_BY_ITEM = {"sort", "groupby", "unique", "min", "max"}
_DEAR = _PADDING | _SLOW | _BY_ITEM | _SEARCHING | _MULTIPLYING
_FIELD = re.compile(r"[%)][-+ #*.\d]*|(?:\{|\]:)[^{}]*")
_TAKES_WIDTH = re.compile(r"[%)][-+ #.\d]*\*|:[^{}:]*\{")


def _cost(name: str, subject: Any, arguments: Sequence[Any], budget: Budget) -> int:
    """A bound on the size of a filter's or method's result, or on its work in the same unit."""
    size = budget.size(subject)
    if name in _BY_ITEM:
        return len(subject) * ITEM if isinstance(subject, str) else size
    if name in _SEARCHING:
        return size * sum(len(one) for one in arguments if isinstance(one, str)) // 100
    numbers = [abs(one) for one in arguments if isinstance(one, int)]
    widest = max([*numbers, *map(budget.size, arguments)], default=0)
    if name in _PADDING:
        return widest * ITEM
    if name in _SLOW:
        return (size + widest) * 100
    text = subject if isinstance(subject, str) else str(subject)
    match name, arguments:
        case "replace", [str(old), str(new), *_]:
            return size + text.count(old) * len(new)
        case "join", _:  # the separator is the method's subject, but the filter's argument
            lists = [one for one in arguments if isinstance(one, (str, *CONTAINERS))]
            return len(subject) * max(map(len, lists), default=0)
        case "indent" | "expandtabs", _:
            return size + (len(text.splitlines()) + text.count("\t")) * widest
        case "format", _:
            fields = _FIELD.findall(text)
            # A width is spelt in its field, or else comes from an argument.
            spelt = " ".join(fields) + (str(arguments) if _TAKES_WIDTH.search(text) else "")
            widths = (int(digits[:12]) for digits in re.findall(r"[^\D0]\d*", spelt))
            return size + len(fields) * max([*widths, *map(budget.size, arguments)], default=0)
    return max(size, ITEM) * widest


def _listed(values: Iterable[Any]) -> list[Any]:
    return [list(one) if isinstance(one, GeneratorType | range) else one for one in values]


def _lazily_checked(items: Iterator[Any], budget: Budget) -> Iterator[Any]:
    size = 0
    for item in items:
        budget.check_time()
        size = budget.check_size(size + (len(item) if isinstance(item, str | list) else 1))
        yield item


def _checked(value: Any) -> Any:
    budget = _budget.get()
    budget.check_time()
    if isinstance(value, str):
        budget.check_size(len(value))
    elif isinstance(value, int):
        budget.check_bits(value.bit_length())
    elif isinstance(value, GeneratorType):
        return _lazily_checked(value, budget)
    else:
        budget.size(value)
    return value


def _timed(value: Any) -> Any:
    _budget.get().check_time()
    return value


def _limited(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
    """A filter that keeps to the budget."""
    first = int(hasattr(function, "jinja_pass_arg"))  # Jinja hands some its context first

    @functools.wraps(function)
    def limited(*args: Any, **kwargs: Any) -> Any:
        budget = _budget.get()
        if name in _DEAR:
            args = (*_listed(args),)
            arguments = [*args[first + 1 :], *kwargs.values()]
            budget.check_size(_cost(name, args[first], arguments, budget))
        return _checked(function(*args, **kwargs))

    return limited


def _concatenated(pieces: Iterable[str]) -> str:
    budget, kept, size = _budget.get(), [], 0
    for piece in pieces:
        kept.append(piece)
        size += len(piece)
        if size > budget.characters:
            budget.check_size(size)
    budget.check_time()
    return "".join(kept)


def _to_json(value: object, ensure_ascii: bool = False, **options: Any) -> str:
    if not any(options.get(layout) for layout in ("indent", "separators")):
        return json.dumps(value, ensure_ascii=ensure_ascii, **options)
    if isinstance(indent := options.get("indent"), int):
        _budget.get().check_size(indent * ITEM)
    pieces = json.JSONEncoder(ensure_ascii=ensure_ascii, **options).iterencode(value)
    return _concatenated(map(_timed, pieces))


def _refuse_messages(reason: object) -> NoReturn:
    raise InputError(f"the chat template refuses these messages: {one_line(reason)}")


def _now(pattern: str) -> str:
    _budget.get().check_size(len(pattern) * 256)  # the most that strftime makes of a character
    return datetime.now().strftime(pattern)


def one_line(reason: object) -> str:
    return " ".join(str(reason)[:300].split())


class _Namespace(Namespace):
    def __repr__(self) -> str:
        """Without its contents, which can change after they were measured."""
        return "<Namespace>"


class _GenerationTag(Extension):
    """{% generation %} marks text for training; here it only renders its body."""

    tags: ClassVar[set[str]] = {"generation"}  # type: ignore[misc]

    def parse(self, parser: Parser) -> list[nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


class _Checks(NodeTransformer):
    """Adds checks to what Jinja's sandbox has no hook for: loops, literals, `~` and comparisons."""

    def visit(self, node: nodes.Node, *args: Any, **kwargs: Any) -> nodes.Node:
        def through(name: str, value: nodes.Node, *arguments: nodes.Node) -> nodes.Filter:
            return nodes.Filter(value, name, list(arguments), [], None, None, lineno=node.lineno)

        self.generic_visit(node)
        match node:
            case nodes.For():
                node.body.insert(0, nodes.ExprStmt(through("(timed)", nodes.Const(None))))
                node.test = node.test and through("(timed)", node.test)
            case nodes.Concat():
                return through("(concatenated)", *node.nodes)
            case nodes.List() | nodes.Dict() | nodes.Tuple(ctx="load"):
                if not all(isinstance(one, nodes.Const) for one in node.items):
                    return through("(checked)", node)
            case nodes.Name(name="varargs" | "kwargs", ctx="load"):
                return through("(checked)", node)
            case nodes.Compare(ops=[nodes.Operand(op="eq" | "ne", expr=nodes.Const())]):
                pass  # the commonest comparison, and always quick
            case nodes.Compare() | nodes.Getitem(arg=nodes.Slice()):
                return through("(timed)", node)
        return node


class _Environment(ImmutableSandboxedEnvironment):
    intercepted_binops = frozenset({"+", "-", "*", "**", "%"})
    concat = staticmethod(_concatenated)

    def __init__(self) -> None:
        super().__init__(
            trim_blocks=True,
            lstrip_blocks=True,
            optimized=False,
            finalize=_timed,
            extensions=["jinja2.ext.loopcontrols", _GenerationTag],
        )
        filters = {**self.filters, "tojson": _to_json}
        self.filters = {name: _limited(name, function) for name, function in filters.items()}
        self.filters |= {
            "(timed)": _timed,
            "(checked)": _checked,
            "(concatenated)": lambda *values: _concatenated(map(str, values)),
        }
        self.tests = {name: self._timed_if_dear(name, test) for name, test in self.tests.items()}
        del self.globals["lipsum"]
        self.globals |= {
            "raise_exception": _refuse_messages,
            "strftime_now": _now,
            "namespace": _Namespace,
        }

    @staticmethod
    def _timed_if_dear(name: str, test: Any) -> Any:
        """`select` can run a test on many items without yielding one."""
        if hasattr(test, "jinja_pass_arg") or name in ("defined", "undefined", "none", "string"):
            return test
        return lambda *args, **kwargs: _timed(test(*args, **kwargs))

    def call(self, context: Context, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        budget = _budget.get()
        budget.check_time()
        name = getattr(function, "__name__", "")
        if isinstance(name, str) and (name := name.removesuffix("_map")) in _DEAR:
            args = (*_listed(args),)
            subject = getattr(getattr(function, "__wrapped__", function), "__self__", "")
            given = [value for key, value in kwargs.items() if not key.startswith("_")]
            budget.check_size(_cost(name, subject, [*args, *given], budget))
        return _checked(super().call(context, function, *args, **kwargs))

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        budget = _budget.get()
        if operator == "+":
            if type(left) is type(right) is str and len(left) + len(right) < _SHORT:
                return left + right  # most of what a template does, so it skips the checks
            if isinstance(left, list) and isinstance(right, list):
                return _timed(budget.joined(left, right))
        elif operator == "%" and isinstance(left, str | bytes):
            arguments = right if isinstance(right, tuple) else [right]
            budget.check_size(_cost("format", left, arguments, budget))
        elif operator == "**" and isinstance(left, int) and isinstance(right, int):
            budget.check_bits((abs(left).bit_length() - 1) * right)
        elif operator == "*" and isinstance(left, int) != isinstance(right, int):
            times, repeated = (left, right) if isinstance(left, int) else (right, left)
            budget.check_size(times * budget.size(repeated))
        return _checked(self.binop_table[operator](left, right))


class SandboxedTemplate:
    """A compiled template. Past a limit it raises `OverLimit`; it may raise anything else too."""

    def __init__(self, source: str) -> None:
        if len(source) > LONGEST_SOURCE:
            raise OverLimit(f"{LONGEST_SOURCE:,} characters of source")
        environment = _Environment()
        tree = environment.parse(source)
        self.names = {node.name for node in tree.find_all(nodes.Name) if node.ctx == "load"}
        _Checks().visit(tree).set_environment(environment)
        self._template = environment.from_string(tree)

    def render(self, variables: Mapping[str, Any]) -> str:
        token = _budget.set(Budget(variables))
        try:
            return self._template.render(variables)
        finally:
            _budget.reset(token)
