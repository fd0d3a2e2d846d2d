"""How Ollama's API describes a model, and says how long to keep it loaded."""

import hashlib
import re
from datetime import UTC, datetime, timedelta

from forerun.runtime.catalogue import ModelInfo
from forerun.server.apis.api_errors import invalid
from forerun.server.apis.wire_format import Json

API_VERSION = "0.12.11"  # clients compare it, to tell whether tools and thinking are supported
_UNITS = {"ns": 1e-9, "us": 1e-6, "µs": 1e-6, "ms": 1e-3, "s": 1, "m": 60, "h": 3600}
_TERM = r"(\d+(?:\.\d*)?|\.\d+)(ns|us|µs|ms|s|m|h)"
_FOR_EVER = timedelta(days=36500)
# Continue asks a model to fill in a middle only if its template mentions this.
_INFILL_NOTE = "{# With a suffix, the prompt is .Prompt and .Suffix between the model's markers. #}"


def keep_alive_seconds(given: object) -> float | None:
    """Parses seconds, or a duration such as "1h30m". None, as any negative one, is no limit."""
    if isinstance(given, str) and re.fullmatch(rf"-?(({_TERM})+|\d+)", given):
        terms = re.findall(_TERM, given) or [(given.lstrip("-"), "s")]
        seconds = sum(float(count) * _UNITS[unit] for count, unit in terms)
        given = -seconds if given.startswith("-") else seconds
    if not isinstance(given, int | float | None):
        raise invalid("keep_alive", 'it must be seconds, or a duration such as "10m"')
    return given if given is not None and 0 <= given < _FOR_EVER.total_seconds() else None


def tag(name: str, info: ModelInfo) -> Json:
    return {
        "name": name,
        "model": name,
        "modified_at": datetime.fromtimestamp(info.modified, UTC).isoformat(),
        "size": info.size,
        "digest": hashlib.sha256(ascii((name, info.size, info.modified)).encode()).hexdigest(),
        "details": {
            "parent_model": "",
            "format": "gguf" if info.quantisation else "safetensors",
            "family": info.family,
            "families": [info.family],
            "parameter_size": _count(info.parameters),
            "quantization_level": info.quantisation,
        },
    }


def running(name: str, info: ModelInfo, context: int, size: int, seconds: float | None) -> Json:
    expiry = datetime.now(UTC) + (_FOR_EVER if seconds is None else timedelta(seconds=seconds))
    now = {"size": size, "size_vram": 0, "expires_at": expiry.isoformat()}
    return tag(name, info) | now | {"context_length": context}


def shown(name: str, info: ModelInfo, context: int) -> Json:
    capabilities = {
        "embedding": info.embeds,
        "completion": not info.embeds,
        "tools": info.template and not info.embeds,
        "insert": info.infills and not info.embeds,
        "thinking": info.thinks and not info.embeds,
    }
    about = tag(name, info)
    return {
        "modified_at": about["modified_at"],
        "details": about["details"],
        "modelfile": f"FROM {name}\n",
        "parameters": f"num_ctx {context}" if context else "",
        "template": info.template + _INFILL_NOTE * bool(capabilities["insert"]),
        "capabilities": [capability for capability, has in capabilities.items() if has],
        "model_info": {
            "general.architecture": info.family,
            "general.basename": name,
            "general.parameter_count": info.parameters,
            f"{info.family}.context_length": context,
            f"{info.family}.embedding_length": info.width,
        },
    }


def _count(parameters: int) -> str:
    return f"{parameters / 1e9:.1f}B" if parameters >= 1e9 else f"{parameters / 1e6:.0f}M"
