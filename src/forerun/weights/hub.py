"""Files from the Hugging Face hub. Once one is in the hub's cache, no network is used for it."""

import contextlib
import errno
import logging
import re
import time
from pathlib import Path

from forerun.errors import ModelError, ResourceError

HUB_ID = re.compile(r"\w[\w.-]{0,95}(/\w[\w.-]{0,95})?")
_PATIENCE_SECONDS = 30
_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = (0.5, 1, 2, 4, 8), 60
_BUSY = (408, 429, 500, 502, 503, 504)
# By name, since versions of the hub's client differ in their HTTP library.
_DROPPED = ("RemoteProtocolError", "ReadError", "ReadTimeout", "WriteError")

_log = logging.getLogger("forerun")


def _response(error: Exception) -> object:
    return getattr(error, "response", None) or getattr(error.__cause__, "response", None)


def _status(error: Exception) -> int | None:
    return getattr(_response(error), "status_code", None)


def fetch(repo: str, filename: str) -> Path | None:
    from huggingface_hub import try_to_load_from_cache

    try:
        cached = try_to_load_from_cache(repo, filename)
    except ValueError:
        raise ModelError(f"{repo!r} is neither a folder nor a valid hub id") from None
    return Path(cached) if isinstance(cached, str) else download(repo, filename)


def has(repo: str, filename: str) -> bool:
    """Whether the file is in the hub's cache."""
    from huggingface_hub import try_to_load_from_cache

    return isinstance(try_to_load_from_cache(repo, filename), str)


def download(repo: str, filename: str, revision: str | None = None) -> Path | None:
    """None if the repository has no such file."""
    from huggingface_hub import errors, try_to_load_from_cache

    if revision and (known := try_to_load_from_cache(repo, filename, revision=revision)):
        return Path(known) if isinstance(known, str) else None
    pauses = iter(_PAUSE_SECONDS)
    while True:
        try:
            return _download_once(repo, filename, revision)
        except errors.RemoteEntryNotFoundError:
            return None
        except errors.GatedRepoError:
            raise ModelError(
                f"{repo} is gated; accept its terms on huggingface.co and run `hf auth login`"
            ) from None
        except Exception as error:  # the hub's client passes on those of its HTTP library
            if revision and _status(error) == 404:  # a mirror does not say what it lacks
                return None
            if not _may_pass(error) or (pause := next(pauses, None)) is None:
                raise _download_error(repo, filename, error) from error
            pause = max(pause, _asked_pause(error))
            _log.info("the hub failed (%s); trying again in %g s", _cause(error), pause)
            time.sleep(pause)


def _download_once(repo: str, filename: str, revision: str | None) -> Path:
    """The hub's client resumes after a dropped connection, and notes a file that is not there."""
    from huggingface_hub import errors, get_hf_file_metadata, hf_hub_download, hf_hub_url

    # Asking first fails at once without a network, where a download retries for 25 s.
    with contextlib.suppress(errors.RemoteEntryNotFoundError):
        url = hf_hub_url(repo, filename, revision=revision)
        get_hf_file_metadata(url, timeout=_PATIENCE_SECONDS)
    return Path(hf_hub_download(repo, filename, revision=revision))


def _may_pass(error: Exception) -> bool:
    return _status(error) in _BUSY or type(error).__name__ in _DROPPED


def _asked_pause(error: Exception) -> int:
    asked = getattr(_response(error), "headers", {}).get("Retry-After", "")
    return min(int(asked), _LONGEST_PAUSE_SECONDS) if re.fullmatch("[0-9]{1,9}", asked) else 0


def _cause(error: Exception) -> str:
    return f"HTTP {status}" if (status := _status(error)) else type(error).__name__


def _download_error(repo: str, filename: str, error: Exception) -> Exception:
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
        return ResourceError(
            f"the disk filled up while downloading {repo}; free space or set HF_HOME"
        )
    if isinstance(error, OSError) and error.errno in (errno.EACCES, errno.EROFS, errno.ENOTDIR):
        return ResourceError(f"cannot store {repo}: {error}; set HF_HOME to another folder")
    if _status(error) in (401, 403, 404):
        return ModelError(
            f"{repo} is not a folder, and the hub has no such model that you may read; "
            "check the spelling, or run `hf auth login` if it is private"
        )
    if _may_pass(error):
        return ModelError(
            f"the hub keeps failing for {filename} of {repo} ({_cause(error)}); try again later"
        )
    return ModelError(
        f"cannot reach the hub for {filename} of {repo} ({_cause(error)}); "
        "check the network and HF_HUB_OFFLINE, or name a local folder"
    )
