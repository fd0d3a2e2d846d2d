"""Importing this has Triton's interpreter remember what it would work out for each operation.

Most of its time goes on describing shapes and types again. No arithmetic changes.
"""

import functools
import math

import numpy as np
import triton
import triton.language as tl
from triton.runtime import interpreter

_patch_language, _numpy_type = interpreter._patch_lang, interpreter._get_np_dtype
_make_block = tl.block_type.__init__
_patched_modules, _numpy_types = set(), {}


def _patch_language_once(function):
    """The patches stay, as a process that interprets never compiles."""
    if function.__module__ not in _patched_modules:
        _patched_modules.add(function.__module__)
        _patch_language(function)
    return interpreter._LangPatchScope()


def _known_numpy_type(dtype):
    if dtype.scalar.is_ptr():
        return np.dtype(np.uint64)
    if (name := dtype.scalar.name) not in _numpy_types:
        _numpy_types[name] = _numpy_type(dtype)
    return _numpy_types[name]


@functools.cache
def _checked_shape(*sizes):
    _make_block(block := object.__new__(tl.block_type), tl.int32, list(sizes))
    return block.shape, block.numel, str(block.shape)


def _block(self, element, shape):
    sizes = [getattr(size, "value", size) for size in shape]
    self.shape, self.numel, spelt = _checked_shape(*sizes)
    self.element_ty, self.name = element, f"<{spelt}, {element}>"


@functools.cache
def _constant_shape(*sizes):
    return tl.tuple([tl.constexpr(size) for size in sizes]), tl.constexpr(math.prod(sizes))


def _tensor(self, handle, type):
    self.handle, self.type, self.dtype = handle, type, type.scalar
    self.shape, self.numel = _constant_shape(*type.shape.values if type.is_block() else ())


if triton.knobs.runtime.interpret:
    interpreter._patch_lang, interpreter._get_np_dtype = _patch_language_once, _known_numpy_type
    tl.block_type.__init__, tl.tensor.__init__ = _block, _tensor
