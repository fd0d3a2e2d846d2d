"""The routes that generate, by path. Replicas, limits, keys and metrics hold for all of them."""

from forerun.server.exchange import Endpoint
from forerun.server.openai import completions, replies

ENDPOINTS = {
    "/v1/chat/completions": Endpoint(completions.parse_chat, replies.stream_error),
    "/v1/completions": Endpoint(completions.parse_text, replies.stream_error),
}
