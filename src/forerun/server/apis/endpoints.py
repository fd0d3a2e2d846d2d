"""The routes that take a body, by path. Replicas, limits, keys and metrics apply to all."""

from forerun.server.apis.anthropic import message_errors, message_requests
from forerun.server.apis.openai import completions, replies, tokenizing
from forerun.server.apis.responses import response_requests, response_writer
from forerun.server.apis.wire_format import Endpoint

_ANTHROPIC_ERRORS = message_errors.stream_error, message_errors.error_body

ENDPOINTS = {
    "/v1/chat/completions": Endpoint(completions.parse_chat, replies.stream_error),
    "/v1/completions": Endpoint(completions.parse_text, replies.stream_error),
    "/v1/responses": Endpoint(response_requests.parse, response_writer.stream_error),
    "/v1/responses/input_tokens": Endpoint(
        response_requests.count_tokens, response_writer.stream_error
    ),
    "/v1/messages": Endpoint(message_requests.parse, *_ANTHROPIC_ERRORS),
    "/v1/messages/count_tokens": Endpoint(message_requests.count_tokens, *_ANTHROPIC_ERRORS),
    "/tokenize": Endpoint(tokenizing.tokenize, replies.stream_error),
    "/detokenize": Endpoint(tokenizing.detokenize, replies.stream_error),
}
