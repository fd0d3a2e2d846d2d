"""Small instances of the types in the official SDKs' unions."""

import collections.abc
import typing

import typing_extensions


def members(union):
    """Its TypedDicts. A union may also list the models of replies, which repeat those."""
    if typing_extensions.is_typeddict(union):
        return [union]
    return [one for inner in typing.get_args(union) for one in members(inner)]


def instance(kind, text="Word"):
    """With its required fields and its type. Every text is `text`, and every list has one item."""
    origin, inner = typing.get_origin(kind), typing.get_args(kind)
    if typing_extensions.is_typeddict(kind):
        hints = typing_extensions.get_type_hints(kind, include_extras=True)
        required = (
            name for name in hints if "Required[" in str(hints[name])[:32] or name == "type"
        )
        return {name: instance(hints[name], text) for name in required}
    if origin is typing.Literal:
        return inner[0]
    if origin is dict or kind is object:
        return {"key": text}
    if isinstance(origin, type) and issubclass(origin, collections.abc.Iterable):
        return [instance(inner[0], text)]
    return instance(inner[0], text) if inner else {str: text, bool: False}.get(kind, 1)
