"""The PyTorch backend's fast path: batch-invariant Triton kernels."""
