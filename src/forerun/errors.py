"""Exceptions. Each message is one line that names the cause and, where there is one, the fix."""

import warnings


class ForerunError(Exception):
    """The base of every error that Forerun raises on purpose."""


class ModelError(ForerunError):
    """A model cannot be found, read or used."""


class NotOnHub(ModelError):
    """The hub has no such model, or none that the user may read."""


class HubUnreachable(ModelError):
    """The hub cannot be reached."""


class Unsupported(ModelError):
    """A backend lacks a feature of the model. The message is only the feature's name."""


class ResourceError(ForerunError):
    """There is too little memory or disk."""


class QueueFull(ResourceError):
    """An engine already holds its maximum number of requests."""


class InputError(ForerunError, ValueError):
    """A prompt, setting or parameter is not valid."""


class PromptTooLong(InputError):
    """A prompt leaves no room for an answer. `tokens` is a lower bound on its length."""

    tokens = context = 0


class LimitExceeded(InputError):
    """Preparing a request exceeded the limit on time or memory."""


class GenerationError(ForerunError):
    """A request that had started cannot go on."""


class WorkerLost(ResourceError, GenerationError):
    """A worker process was killed from outside, so a retry of the request may succeed."""


class TrainingError(ForerunError):
    """A drafter cannot be fitted to its data."""


class DeadEnd(GenerationError):
    """A request's grammar and sampling options together allow no next token."""


class MaskNotReady(GenerationError):
    """A grammar's token mask is still being computed. The request resumes in a later round."""


class ForerunWarning(UserWarning):
    """A request is answered without a part of what it asked for."""


def warn(message: str) -> None:
    warnings.warn(message, ForerunWarning, stacklevel=2)


def how_to_add(extra: str) -> str:
    """The fix for a missing optional package."""
    return f"run pip install '.[{extra}]' in Forerun's folder, or install its wheel with [{extra}]"
