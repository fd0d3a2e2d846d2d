"""The memory that a sequence takes on the native backend."""

from forerun import _native
from forerun.models.layers import Attention, Block, DeltaNet, ShortConvolution
from forerun.models.spec import ModelSpec
from forerun.models.streams import NgramEmbedding


def page_bytes(spec: ModelSpec) -> int:
    """Of one KV page, through all layers."""
    paged = (one for one in spec.attentions if one.kv_layer is None and not one.keeps_only_window)
    heads = [(mixer.kv_heads, mixer.head_dim, mixer.quantises_kv) for mixer in paged]
    heads += [(1, mixer.index_dim, False) for mixer in spec.attentions if mixer.indexer]
    return sum(_native.kv_page_bytes(*one) for one in heads)


def state_pages(spec: ModelSpec) -> int:
    """How many of those would hold what a sequence keeps outside its pages."""
    return -(
        -sum(_state_bytes(one) for layer in spec.layers for one in layer.blocks) // page_bytes(spec)
    )


def _state_bytes(block: Block) -> int:
    match block:
        case DeltaNet():
            matrix = block.value_heads * block.key_dim * block.value_dim
            return _native.state_bytes(block.channels, block.taps - 1, matrix)
        case ShortConvolution():
            return _native.state_bytes(block.hidden, block.taps - 1)
        case NgramEmbedding():
            reach = (block.taps - 1) * len(block.multipliers)
            return _native.state_bytes(block.streams * block.hidden, reach)
        case Attention(keeps_only_window=True, kv_layer=None):
            return _native.state_bytes(
                kv_heads=block.kv_heads, head_dim=block.head_dim, window=block.window
            )
    return 0
