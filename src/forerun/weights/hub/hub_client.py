"""Files from the Hugging Face hub. A file that is in the hub's cache needs no network."""

import contextlib
import errno
import hashlib
import logging
import re
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import TypeVar

from forerun.errors import HubUnreachable, ModelError, NotOnHub, ResourceError

_Result = TypeVar("_Result")

_TIMEOUT_SECONDS = 30
_PAUSE_SECONDS = (0.5, 1, 2, 4, 8)  # before each retry
_MAX_PAUSE_SECONDS = 60  # whatever Retry-After asks for
_HASH = re.compile("[0-9a-f]{40}|[0-9a-f]{64}")
_BUSY = (408, 429, 500, 502, 503, 504)
# By name, since versions of the hub's client differ in their HTTP library.
_DROPPED = ("RemoteProtocolError", "ReadError", "ReadTimeout", "WriteError")

_log = logging.getLogger("forerun")


def _response(error: Exception) -> object:
    return getattr(error, "response", None) or getattr(error.__cause__, "response", None)


def _status(error: Exception) -> int | None:
    return getattr(_response(error), "status_code", None)


def fetch(repo: str, filename: str, revision: str | None = None) -> Path | None:
    """Downloads a file, unless it is cached. None if the repository has no such file."""
    if isinstance(cached := _cached(repo, filename, revision), str):
        return Path(cached)
    return _with_retries(repo, revision, lambda: _download_once(repo, filename, revision))


@contextlib.contextmanager
def offline() -> Iterator[None]:
    """Keeps this whole process from the hub."""
    from huggingface_hub import constants

    earlier, constants.HF_HUB_OFFLINE = constants.HF_HUB_OFFLINE, True
    try:
        yield
    finally:
        constants.HF_HUB_OFFLINE = earlier


def has(repo: str, filename: str) -> bool:
    """Whether the file is in the hub's cache."""
    return isinstance(_cached(repo, filename, None), str)


def download(repo: str, filename: str, commit: str) -> Path | None:
    """As `fetch`, for a commit that exists. A file that it lacks is not asked for twice."""
    if known := _cached(repo, filename, commit):
        return Path(known) if isinstance(known, str) else None
    try:
        return fetch(repo, filename, commit)
    except NotOnHub as error:
        if isinstance(error.__cause__, Exception) and _status(error.__cause__) == 404:
            return None  # a mirror does not say what it lacks
        raise


def cached_files(repo: str, revision: str | None) -> list[str]:
    return list(_snapshot(repo, revision))


def mend(repo: str, revision: str | None, wanted: Callable[[str], bool]) -> None:
    """Fetches each cached file again whose bytes are not the hub's."""
    from huggingface_hub import hf_hub_download

    for name, path in _snapshot(repo, revision).items():
        commit = path.parents[name.count("/")].name
        if wanted(name) and _is_damaged(path, repo, name, commit):
            _log.warning("%s of %s is damaged, and is fetched again", name, repo)
            again = partial(hf_hub_download, repo, name, revision=commit, force_download=True)
            _with_retries(repo, revision, again)


def _snapshot(repo: str, revision: str | None) -> dict[str, Path]:
    from huggingface_hub import constants
    from huggingface_hub.file_download import repo_folder_name

    try:
        folder = Path(constants.HF_HUB_CACHE, repo_folder_name(repo_id=repo, repo_type="model"))
        reference = folder / "refs" / (revision or "main")
        commit = reference.read_text().strip() if reference.is_file() else str(revision)
        snapshot = folder / "snapshots" / commit
        files = filter(Path.is_file, snapshot.rglob("*"))
        return {path.relative_to(snapshot).as_posix(): path for path in files}
    except (OSError, ValueError):
        return {}


def _is_damaged(path: Path, repo: str, filename: str, commit: str) -> bool:
    """Checks a file against the hash that names its blob, or else against the hub's."""
    from huggingface_hub import get_hf_file_metadata, hf_hub_url

    tag, size = path.readlink().name if path.is_symlink() else "", path.stat().st_size
    if not _HASH.fullmatch(tag):
        try:
            about = get_hf_file_metadata(hf_hub_url(repo, filename, revision=commit))
        except Exception:  # without the hub, nothing is known against it
            return False
        if not _HASH.fullmatch(tag := about.etag or ""):
            return about.size not in (None, size)
    digests = [hashlib.sha256()]
    if len(tag) == 40:  # some mirrors leave out Git's header
        digests = [hashlib.sha1(b"blob %d\0" % size), hashlib.sha1()]
    with path.open("rb") as stream:
        while piece := stream.read(1 << 22):
            for digest in digests:
                digest.update(piece)
    return all(digest.hexdigest() != tag for digest in digests)


def listed_files(repo: str, revision: str | None) -> list[str]:
    from huggingface_hub import HfApi

    def ask() -> list[str]:
        about = HfApi().model_info(repo, revision=revision, timeout=_TIMEOUT_SECONDS)
        return [file.rfilename for file in about.siblings or ()]

    _cached(repo, "README.md", revision)  # refuses a bad id
    return _with_retries(repo, revision, ask) or []


def size_of(repo: str, filename: str, revision: str | None) -> int:
    from huggingface_hub import get_hf_file_metadata, hf_hub_url

    url = hf_hub_url(repo, filename, revision=revision)
    ask = partial(get_hf_file_metadata, url, timeout=_TIMEOUT_SECONDS)
    about = _with_retries(repo, revision, ask)
    return (about and about.size) or 0


def _cached(repo: str, filename: str, revision: str | None) -> object:
    from huggingface_hub import try_to_load_from_cache

    try:
        return try_to_load_from_cache(repo, filename, revision=revision)
    except ValueError:
        raise ModelError(f"{repo!r} is neither a folder nor a valid hub id") from None


def _with_retries(repo: str, revision: str | None, ask: Callable[[], _Result]) -> _Result | None:
    """Calls `ask`, with retries on transient errors. None if the hub has no such file."""
    from huggingface_hub import errors

    pauses = iter(_PAUSE_SECONDS)
    while True:
        try:
            return ask()
        except errors.RemoteEntryNotFoundError:
            return None
        except errors.GatedRepoError:
            raise ModelError(
                f"{repo} is gated; accept its terms at https://huggingface.co/{repo}, "
                "and run `hf auth login`"
            ) from None
        except errors.RevisionNotFoundError as error:
            raise NotOnHub(
                f"{repo} has no branch, tag or commit {revision}; check it, or leave it out"
            ) from error
        except Exception as error:  # the hub's client passes on those of its HTTP library
            if not _is_transient(error) or (pause := next(pauses, None)) is None:
                raise _hub_error(repo, revision, error) from error
            pause = max(pause, _retry_after(error))
            _log.info("the hub failed (%s); trying again in %g s", _cause(error), pause)
            time.sleep(pause)


def _download_once(repo: str, filename: str, revision: str | None) -> Path:
    """The hub's client resumes after a dropped connection, and notes a file that is not there."""
    from huggingface_hub import errors, get_hf_file_metadata, hf_hub_download, hf_hub_url

    # Asking first fails at once without a network, where a download retries for 25 s.
    with contextlib.suppress(errors.RemoteEntryNotFoundError):
        url = hf_hub_url(repo, filename, revision=revision)
        get_hf_file_metadata(url, timeout=_TIMEOUT_SECONDS)
    return Path(hf_hub_download(repo, filename, revision=revision))


def _is_transient(error: Exception) -> bool:
    return _status(error) in _BUSY or type(error).__name__ in _DROPPED


def _retry_after(error: Exception) -> int:
    asked = getattr(_response(error), "headers", {}).get("Retry-After", "")
    return min(int(asked), _MAX_PAUSE_SECONDS) if re.fullmatch("[0-9]{1,9}", asked) else 0


def _cause(error: Exception) -> str:
    return f"HTTP {status}" if (status := _status(error)) else type(error).__name__


def _hub_error(repo: str, revision: str | None, error: Exception) -> Exception:
    from huggingface_hub import constants

    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
        return ResourceError(
            f"the disk filled up while downloading {repo}; free space or set HF_HOME"
        )
    if isinstance(error, OSError) and error.errno in (errno.EACCES, errno.EROFS, errno.ENOTDIR):
        return ResourceError(f"cannot store {repo}: {error}; set HF_HOME to another folder")
    name = f"{repo}@{revision}" if revision else repo
    if _status(error) in (401, 403, 404):
        fix = "check the spelling" if "/" in repo else "write it as owner/name"
        return NotOnHub(
            f"{name} is not a folder, and the hub has no such model that you may read; "
            f"{fix}, or run `hf auth login` if it is private"
        )
    if _is_transient(error):
        return HubUnreachable(
            f"the hub keeps failing for {name} ({_cause(error)}); try again later"
        )
    if constants.HF_HUB_OFFLINE:
        return HubUnreachable(
            f"{name} is not a folder or fully downloaded, and HF_HUB_OFFLINE puts the hub out of "
            "reach; unset it, or name a local folder"
        )
    return HubUnreachable(
        f"{name} is not a folder or fully downloaded, and the hub is out of reach "
        f"({_cause(error)}); check the network, or name a local folder"
    )
