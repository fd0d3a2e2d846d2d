"""The memory that a sequence takes on the native backend."""

from forerun import _native
from forerun.models.layers import Attention, DeltaNet, ShortConvolution, Sublayer
from forerun.models.spec import ModelSpec
from forerun.models.streams import NgramEmbedding


def page_bytes(spec: ModelSpec) -> int:
    """The size of one KV page, summed over all layers."""
    paged = (
        mixer for mixer in spec.attentions if mixer.kv_layer is None and not mixer.keeps_only_window
    )
    shapes = [(mixer.kv_heads, mixer.head_dim, mixer.quantises_kv) for mixer in paged]
    shapes += [(1, mixer.index_dim, False) for mixer in spec.attentions if mixer.indexer]
    return sum(_native.kv_page_bytes(*shape) for shape in shapes)


def recurrent_state_pages(spec: ModelSpec) -> int:
    """The size of a sequence's recurrent state, in KV pages, rounded up."""
    return -(
        -sum(_state_bytes(sublayer) for layer in spec.layers for sublayer in layer.sublayers)
        // page_bytes(spec)
    )


def _state_bytes(sublayer: Sublayer) -> int:
    match sublayer:
        case DeltaNet():
            matrix = sublayer.value_heads * sublayer.key_dim * sublayer.value_dim
            return _native.state_bytes(sublayer.channels, sublayer.taps - 1, matrix)
        case ShortConvolution():
            return _native.state_bytes(sublayer.hidden, sublayer.taps - 1)
        case NgramEmbedding():
            reach = (sublayer.taps - 1) * len(sublayer.multipliers)
            return _native.state_bytes(sublayer.streams * sublayer.hidden, reach)
        case Attention(keeps_only_window=True, kv_layer=None):
            return _native.state_bytes(
                kv_heads=sublayer.kv_heads, head_dim=sublayer.head_dim, window=sublayer.window
            )
    return 0
