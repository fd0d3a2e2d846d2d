"""Builds the whole conversation from a request's items and the stored responses it refers to."""

import json
import re
from collections.abc import Mapping, Sequence

from forerun.server.apis.api_errors import invalid
from forerun.server.apis.response_store import NOT_STORED, StoredResponse
from forerun.server.apis.responses.response_bodies import Item, ResponsesBody

# An output item's id holds its response's id and its index in that response.
_ITEM_ID = re.compile(r"[a-z]+_([0-9a-f]{1,64})_([0-9]{1,6})")
_REQUIRED_FIELDS = {
    "message": ["role", "content"],
    "function_call": ["call_id", "name"],
    "custom_tool_call": ["call_id", "name", "input"],
    "agent_message": ["content"],
    "function_call_output": ["call_id", "output"],
    "custom_tool_call_output": ["call_id", "output"],
}


def item_id(prefix: str, response_id: str, index: int) -> str:
    return f"{prefix}_{response_id.removeprefix('resp_')}_{index}"


def _locate(reference: Item) -> tuple[str, int]:
    """Returns the id of the response that holds a referenced item, and the item's index there."""
    found = _ITEM_ID.fullmatch(reference.id or "")
    return (f"resp_{found[1]}", int(found[2])) if found else ("", 0)


def referenced_responses(body: ResponsesBody) -> frozenset[str]:
    ids = [_locate(item)[0] for item in body.input if item.is_reference]
    return frozenset([*ids, *filter(None, [body.previous_response_id])])


def all_items(body: ResponsesBody, recalled: Mapping[str, StoredResponse]) -> list[Item]:
    outputs = {id: json.loads(stored.response)["output"] for id, stored in recalled.items()}
    items: list[Item] = []
    if previous := body.previous_response_id:
        if previous not in recalled:
            raise invalid("previous_response_id", NOT_STORED, "previous_response_not_found")
        items += map(
            Item.model_validate, json.loads(recalled[previous].history) + outputs[previous]
        )
    for number, item in enumerate(body.input):
        if item.is_reference:
            id, index = _locate(item)
            if index >= len(outputs.get(id, ())):
                raise invalid(f"input[{number}].id", NOT_STORED, "item_not_found")
            item = Item.model_validate(outputs[id][index])
        for name in _REQUIRED_FIELDS.get(item.type, ()):
            # A result may name its function instead of its call.
            is_named = (item.type, name) == ("function_call_output", "call_id") and item.name
            if getattr(item, name) is None and not is_named:
                raise invalid(f"input[{number}].{name}", "field required")
        items.append(item)
    if not items:
        raise invalid("input", "field required")
    return items


def as_history(items: Sequence[Item]) -> bytes:
    return json.dumps(
        [item.model_dump(exclude_none=True, exclude={"id"}) for item in items]
    ).encode()
