"""The options with which a model is loaded, checked once and then frozen."""

import enum
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, TypeAlias, get_args

from forerun.drafter import Drafter
from forerun.errors import InputError
from forerun.system.cores import physical_cores
from forerun.utils.checks import check_choice, check_integer, check_text, is_list, refuse
from forerun.utils.sizes import parse_size

DraftChoice: TypeAlias = str | os.PathLike[str] | Drafter
VerifierName: TypeAlias = Literal["coupled", "rejection"]
PrecisionName: TypeAlias = Literal["auto", "q8", "q4", "bf16", "fp16", "fp32"]
KvPrecisionName: TypeAlias = Literal["auto", "q8"]
BackendName: TypeAlias = Literal["auto", "native", "torch"]
DiskCache: TypeAlias = Literal["auto", "off"] | int  # or its cap in bytes

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
MAX_DRAFT_TOKENS = 64
_MAX_THREADS = 1024


class DrafterKind(enum.Enum):
    AUTO = enum.auto()
    LOOKUP = enum.auto()
    SELF = enum.auto()
    MTP = enum.auto()
    CHECKPOINT = enum.auto()  # a draft model or a draft head: its files say which
    PLUGIN = enum.auto()


@dataclass(frozen=True)
class DrafterSpec:
    """One `--draft` value, parsed."""

    kind: DrafterKind
    name: str  # as the user gave it
    plugin: Drafter | None = field(default=None, hash=False)


DrafterSpecs: TypeAlias = tuple[DrafterSpec, ...]  # empty for plain decoding

AUTO = DrafterSpec(DrafterKind.AUTO, "auto")
LOOKUP = DrafterSpec(DrafterKind.LOOKUP, "lookup")
SELF = DrafterSpec(DrafterKind.SELF, "self")
MTP = DrafterSpec(DrafterKind.MTP, "mtp")
NO_DRAFTER = "none"
_KEYWORDS = {spec.name: spec for spec in (AUTO, LOOKUP, SELF)}


@dataclass(frozen=True, kw_only=True)
class EngineConfig:
    """The arguments of `LLM`. None is "auto", or no limit."""

    model: str
    drafters: DrafterSpecs
    draft_tokens: int | None
    shared_lookup: bool
    verify: VerifierName
    precision: PrecisionName
    kv_precision: KvPrecisionName
    context: int | None
    threads: int
    memory: int | None
    prefix_cache: int | None
    disk_cache: DiskCache
    backend: BackendName
    device: str | None
    draft_device: str | None
    max_running: int | None = None  # only the server sets it
    learns: bool = False  # likewise: memory is kept for training its draft model


def parse_config(
    model: str | os.PathLike[str] = DEFAULT_MODEL,
    *,
    draft: DraftChoice | Sequence[DraftChoice] | None = "auto",
    draft_tokens: int | Literal["auto"] = "auto",
    shared_lookup: bool = True,
    verify: VerifierName = "coupled",
    precision: PrecisionName = "auto",
    kv_precision: KvPrecisionName = "auto",
    context: int | None = None,
    threads: int | None = None,
    memory: int | str | None = None,
    prefix_cache: int | str | None = None,
    disk_cache: bool | int | str | None = None,
    backend: BackendName = "auto",
    device: str | None = None,
    draft_device: str | None = None,
) -> EngineConfig:
    """Checks the options that `LLM` documents, without opening any file."""
    check_choice("precision", precision, get_args(PrecisionName))
    check_choice("kv_precision", kv_precision, get_args(KvPrecisionName))
    check_choice("verify", verify, get_args(VerifierName))
    check_choice("backend", backend, get_args(BackendName))
    if not isinstance(shared_lookup, bool):
        raise refuse("shared_lookup", "True or False", shared_lookup)
    length = None
    if draft_tokens != "auto":
        length = check_integer("draft_tokens", draft_tokens, 0, MAX_DRAFT_TOKENS)
    threads = physical_cores() if threads is None else threads
    return EngineConfig(
        model=check_text(
            "the model", os.fspath(model) if isinstance(model, os.PathLike) else model
        ),
        drafters=parse_drafters(draft),
        draft_tokens=length,
        shared_lookup=shared_lookup,
        verify=verify,
        precision=precision,
        kv_precision=kv_precision,
        context=None if context is None else check_integer("context", context, 2),
        threads=check_integer("threads", threads, 1, _MAX_THREADS),
        memory=None if memory is None else parse_size("memory", memory),
        prefix_cache=None if prefix_cache is None else _cache_size("prefix_cache", prefix_cache),
        disk_cache=_disk_cache(disk_cache),
        backend=backend,
        device=_checked_device("device", device),
        draft_device=_checked_device("draft_device", draft_device),
    )


def parse_drafters(draft: Any) -> DrafterSpecs:
    """Parses one `draft` value, or a list of them."""
    choices = draft if is_list(draft) else [NO_DRAFTER if draft is None else draft]
    specs = dict.fromkeys(map(_parse_drafter, choices))
    if None in specs and len(specs) > 1:
        raise InputError("draft cannot be both none and something else; leave one out")
    return tuple(filter(None, specs))


def drafter_names(specs: DrafterSpecs) -> list[str]:
    """The drafters' names, as a user would give them."""
    return [spec.name for spec in specs] or [NO_DRAFTER]


def _parse_drafter(choice: object) -> DrafterSpec | None:
    if isinstance(choice, Drafter):
        return DrafterSpec(DrafterKind.PLUGIN, type(choice).__name__, choice)
    if not isinstance(choice, str | os.PathLike):
        raise refuse("draft", "auto, none, lookup, self, mtp, a model or a Drafter", choice)
    if isinstance(choice, str) and choice in (NO_DRAFTER, *_KEYWORDS):
        return _KEYWORDS.get(choice)
    if choice == MTP.name and not os.path.exists(MTP.name):  # a folder of that name comes first
        return MTP
    return DrafterSpec(DrafterKind.CHECKPOINT, check_text("the drafter", os.fspath(choice)))


def _cache_size(name: str, size: int | str) -> int:
    return 0 if size in (0, "off") else parse_size(name, size, "off, or ")


def _disk_cache(given: bool | int | str | None) -> DiskCache:
    if given is True or given == "auto":
        return "auto"
    return (given is not None and _cache_size("disk_cache", given)) or "off"


def _checked_device(name: str, device: object) -> str | None:
    if device is None or device == "auto":
        return None
    if not re.fullmatch(r"cpu|mps|cuda(:(0|[1-9][0-9]{0,2}))?", str(device)):
        raise refuse(name, "cpu, mps, cuda, or one GPU such as cuda:1", device)
    return str(device)
