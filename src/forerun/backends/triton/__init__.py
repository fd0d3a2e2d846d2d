"""The PyTorch backend's fast path: Triton kernels whose result for a row ignores the other rows."""
