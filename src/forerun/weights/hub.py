"""Files from the Hugging Face hub. Once one is in the hub's cache, no network is used for it."""

import errno
import re
from pathlib import Path

from forerun.errors import ModelError, ResourceError

HUB_ID = re.compile(r"\w[\w.-]{0,95}(/\w[\w.-]{0,95})?")
_PATIENCE_SECONDS = 30


def _status(error: Exception) -> int | None:
    response = getattr(error, "response", None) or getattr(error.__cause__, "response", None)
    return getattr(response, "status_code", None)


def fetch(repo: str, filename: str) -> Path | None:
    from huggingface_hub import try_to_load_from_cache

    try:
        cached = try_to_load_from_cache(repo, filename)
    except ValueError:
        raise ModelError(f"{repo!r} is neither a folder nor a valid hub id") from None
    return Path(cached) if isinstance(cached, str) else download(repo, filename)


def download(repo: str, filename: str, revision: str | None = None) -> Path | None:
    from huggingface_hub import errors, get_hf_file_metadata, hf_hub_download, hf_hub_url

    try:
        # Asking first fails at once without a network, where a download retries for 25 s.
        get_hf_file_metadata(
            hf_hub_url(repo, filename, revision=revision), timeout=_PATIENCE_SECONDS
        )
        return Path(hf_hub_download(repo, filename, revision=revision))
    except errors.RemoteEntryNotFoundError:
        return None
    except errors.GatedRepoError:
        raise ModelError(
            f"{repo} is gated; accept its terms on huggingface.co and run `hf auth login`"
        ) from None
    except Exception as error:  # the hub's client passes on those of its HTTP library
        if revision and _status(error) == 404:  # a mirror does not say what it lacks
            return None
        raise _download_error(repo, filename, error) from error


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
    return ModelError(
        f"cannot reach the hub for {filename} of {repo} ({type(error).__name__}); "
        "check the network and HF_HUB_OFFLINE, or name a local folder"
    )
