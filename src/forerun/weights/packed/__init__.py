"""Weights in the layout that the native kernels read, and their cache on disk."""
