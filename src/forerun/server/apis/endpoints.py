"""The routes that take a body, by path. Replicas, limits, keys and metrics apply to all."""

from forerun.server.apis.anthropic import message_errors, message_requests
from forerun.server.apis.llama_cpp import infilling
from forerun.server.apis.ollama import ollama_requests, ollama_writer
from forerun.server.apis.openai import completions, embeddings, replies, tokenizing
from forerun.server.apis.responses import response_requests, response_writer
from forerun.server.apis.wire_format import Endpoint
from forerun.server.http.event_stream import JSON_LINES

_ANTHROPIC_ERRORS = message_errors.stream_error, message_errors.error_body
_OLLAMA = ollama_writer.stream_error, ollama_writer.ollama_error, JSON_LINES

ENDPOINTS = {
    "/v1/chat/completions": Endpoint(completions.parse_chat, replies.stream_error),
    "/v1/completions": Endpoint(completions.parse_text, replies.stream_error),
    "/v1/responses": Endpoint(response_requests.parse, response_writer.stream_error),
    "/v1/responses/input_tokens": Endpoint(
        response_requests.count_tokens, response_writer.stream_error
    ),
    "/v1/messages": Endpoint(message_requests.parse, *_ANTHROPIC_ERRORS),
    "/v1/messages/count_tokens": Endpoint(message_requests.count_tokens, *_ANTHROPIC_ERRORS),
    "/v1/embeddings": Endpoint(embeddings.parse, replies.stream_error, task="embedding"),
    "/infill": Endpoint(infilling.parse, infilling.stream_error, task="infill"),
    "/api/chat": Endpoint(ollama_requests.parse_chat, *_OLLAMA),
    "/api/generate": Endpoint(ollama_requests.parse_generate, *_OLLAMA),
    "/api/embed": Endpoint(ollama_requests.parse_embed, *_OLLAMA, "embedding"),
    "/api/embeddings": Endpoint(ollama_requests.parse_embedding, *_OLLAMA, "embedding"),
    "/tokenize": Endpoint(tokenizing.tokenize, replies.stream_error),
    "/detokenize": Endpoint(tokenizing.detokenize, replies.stream_error),
}
