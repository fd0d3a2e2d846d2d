"""Writes the header of a GGUF file from any values, sensible or not."""

import struct

from forerun.weights.gguf.header import GGML_TYPES


def tensor_table(stored):
    """Where the tensors' data begin, and the entries that `header_bytes` takes."""
    start, numbers = (
        min(one.offset for one in stored.values()),
        {k: n for n, k in GGML_TYPES.items()},
    )
    return start, {
        name: [*one.shape[::-1], numbers[one.kind], one.offset - start]
        for name, one in stored.items()
    }


def encoded(value):
    """Its type's number and its bytes. What GGUF cannot hold becomes an empty list."""
    match value:
        case bool():
            return 7, bytes([value])
        case int():
            return (11, struct.pack("<q", value)) if value < 0 else (10, unsigned(value))
        case float():
            return 12, struct.pack("<d", value)
        case str():
            data = value.encode(errors="surrogatepass")
            return 8, unsigned(len(data)) + data
    items = [encoded(item) for item in value] if isinstance(value, list) else []
    kind = items[0][0] if items else 0
    kept = [data for its, data in items if its == kind]
    return 9, struct.pack("<IQ", kind, len(kept)) + b"".join(kept)


def unsigned(value, size=8):
    return (value % 256**size if isinstance(value, int) else 0).to_bytes(size, "little")


def header_bytes(metadata, tensors):
    metadata = {key: encoded(value) for key, value in metadata.items() if value is not None}
    parts = [b"GGUF", struct.pack("<IQQ", 3, len(tensors), len(metadata))]
    for key, (kind, data) in metadata.items():
        parts += [encoded(key)[1], unsigned(kind, 4), data]
    for name, entry in tensors.items():
        *sizes, kind, offset = entry if isinstance(entry, list) and len(entry) > 1 else [0, 0]
        parts += [encoded(name)[1], unsigned(len(sizes), 4), *map(unsigned, sizes)]
        parts += [unsigned(kind, 4), unsigned(offset)]
    data = b"".join(parts)
    return data + bytes(-len(data) % 32)
