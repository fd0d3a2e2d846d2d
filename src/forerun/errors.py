"""Exceptions. Each message is one line that names the cause and, where there is one, the fix."""

import warnings


class ForerunError(Exception):
    """The base of every error that Forerun raises on purpose."""


class ModelError(ForerunError):
    """A model cannot be found, read or used."""


class NotOnHub(ModelError):
    """The hub has no such model, or none that the user may read."""


class HubUnreachable(ModelError):
    """The hub cannot be asked."""


class Unsupported(ModelError):
    """The native backend lacks something. The message is only its name."""


class ResourceError(ForerunError):
    """There is too little memory or disk."""


class QueueFull(ResourceError):
    """An engine has as many requests as it was told to take."""


class InputError(ForerunError, ValueError):
    """A prompt, setting or parameter is not valid."""


class PromptTooLong(InputError):
    """A prompt leaves no room for an answer. It has at least `tokens`."""

    tokens = context = 0


class LimitExceeded(InputError):
    """A request needs more time or memory for its preparation than one may have."""


class GenerationError(ForerunError):
    """A request that had started cannot go on."""


class WorkerLost(ResourceError, GenerationError):
    """A worker process was ended from outside, so the same request may succeed the next time."""


class TrainingError(ForerunError):
    """A drafter cannot be fitted to its data."""


class DeadEnd(GenerationError):
    """A request's own grammar and options leave it no next token."""


class MaskNotReady(GenerationError):
    """A grammar's mask is still being made. Its request goes on in a later round."""


class ForerunWarning(UserWarning):
    """A request is answered without a part of what it asked for."""


def warn(message: str) -> None:
    warnings.warn(message, ForerunWarning, stacklevel=2)
