"""The routes that generate, by path. Replicas, limits, keys and metrics hold for all of them."""

from forerun.server.exchange import Endpoint
from forerun.server.openai import completions

ENDPOINTS = {
    "/v1/chat/completions": Endpoint(completions.open_chat, completions.stream_error),
    "/v1/completions": Endpoint(completions.open_text, completions.stream_error),
}
