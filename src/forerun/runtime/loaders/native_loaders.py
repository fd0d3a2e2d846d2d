"""Loaders for the native backend."""

from forerun import _native
from forerun.backends.base import Backend
from forerun.backends.native.footprint import page_bytes, recurrent_state_pages
from forerun.backends.native.native_backend import KvMemory, NativeBackend
from forerun.backends.native.native_head import NativeDraftHead
from forerun.backends.native.packed_model import PackedWeights
from forerun.backends.native.shortlist import rough_head_bytes, with_rough_head
from forerun.kv.manager import KvManager
from forerun.runtime.loaders.base import MemoryPlan, tapped_page_bytes
from forerun.runtime.model import Model
from forerun.speculation.policy.costs import DENSE, Sparsity
from forerun.system.memory import available_memory
from forerun.weights.packed.layout import DraftHeadLayout, Layout, Precision
from forerun.weights.packed.packed_cache import load_packed
from forerun.weights.safetensors.head_checkpoint import DraftHeadCheckpoint


def sparsity_of(layout: Layout | None) -> Sparsity:
    """How a model's weight reads grow with a pass's rows. `DENSE` for a model without experts."""
    if not layout or not (experts := layout.spec.experts):
        return DENSE
    chosen = experts.chosen / experts.count
    return Sparsity(chosen, (1 - chosen) * layout.expert_bytes / layout.bytes_per_pass)


class NativeLoader:
    on_gpu = False
    survives_fork = True

    def __init__(self, model: Model, precision: Precision, quantises_kv: bool = False) -> None:
        spec = model.spec.with_quantised_kv() if quantises_kv else model.spec
        self.quantises_kv = quantises_kv
        self.model, self.name, self.identity = model, model.name, model.checkpoint.identity
        self.precision, self.precision_name = precision, precision.name
        self.vocabulary, self.context = spec.vocabulary, spec.context
        self.usual_context = min(
            mixer.rope.usual_context(spec.context) for mixer in spec.attentions
        )
        self.parameters = spec.active_parameters
        self.layers, self.hidden = len(spec.layers), spec.hidden
        self.layout = Layout(spec, precision)
        self.weight_bytes, self.page_bytes = self.layout.size, page_bytes(spec)
        self.recurrent_state_pages = recurrent_state_pages(spec)

    def free_memory(self) -> int:
        return available_memory()

    def load(
        self, plan: MemoryPlan, pool: _native.Pool, target: Backend | None = None
    ) -> NativeBackend:
        memory, borrowed = self._kv(plan, target)
        asked = min(plan.asked_context or plan.context, self.context)
        context = min(plan.context, asked)
        return NativeBackend(self._weights(pool, target), pool, context, memory, asked, borrowed)

    def _weights(self, pool: _native.Pool, target: Backend | None) -> PackedWeights:
        data, checksum = load_packed(self.model.checkpoint, self.layout, pool)
        return PackedWeights(self.layout, data, checksum=checksum)

    def _kv(self, plan: MemoryPlan, target: Backend | None) -> tuple[KvMemory, KvManager | None]:
        return KvMemory(self.layout.spec, plan.pages, plan.idle_pages), None


class NativeDraftModelLoader(NativeLoader):
    """Loads a draft model. Only its highest logits must be accurate, so it may get a rough head."""

    def __init__(self, model: Model, precision: Precision) -> None:
        super().__init__(model, precision)
        self.weight_bytes += rough_head_bytes(self.layout)

    def _weights(self, pool: _native.Pool, target: Backend | None) -> PackedWeights:
        return with_rough_head(super()._weights(pool, target), pool)


class SharedWeightsLoader(NativeLoader):
    """Loads the target as its own drafter, sharing its weights but with a separate KV cache."""

    def __init__(self, target: NativeLoader) -> None:
        super().__init__(target.model, target.precision, target.quantises_kv)
        self.weight_bytes = 0

    def _weights(self, pool: _native.Pool, target: Backend | None) -> PackedWeights:
        assert isinstance(target, NativeBackend)
        return target.weights


class SharedKvLoader(NativeLoader):
    """Loads the target at another precision as its own drafter, sharing its KV cache."""

    def __init__(self, target: NativeLoader, precision: Precision) -> None:
        super().__init__(target.model, precision, target.quantises_kv)
        self.page_bytes = 0

    def _kv(self, plan: MemoryPlan, target: Backend | None) -> tuple[KvMemory, KvManager | None]:
        assert isinstance(target, NativeBackend)
        return target.memory, target.kv


class NativeDraftHeadLoader:
    survives_fork = True
    recurrent_state_pages = 0

    def __init__(self, head: DraftHeadCheckpoint, precision: Precision) -> None:
        self._head, self._layout = head, DraftHeadLayout(head.spec, precision)
        self.name, self.identity, self.context = head.name, head.identity, head.spec.context
        self.weight_bytes = self._layout.size
        self.page_bytes = page_bytes(head.spec) + tapped_page_bytes(head.spec)

    def free_memory(self) -> int:
        return available_memory()

    def load(
        self, plan: MemoryPlan, pool: _native.Pool, target: Backend | None = None
    ) -> NativeDraftHead:
        head, context = self._head, min(plan.context, self.context)
        weights = PackedWeights(self._layout, load_packed(head, self._layout, pool).data)
        memory = KvMemory(head.spec, plan.pages, plan.idle_pages)
        return NativeDraftHead(
            head.spec, weights, pool, context, memory, head.token_ids, head.frequent
        )
