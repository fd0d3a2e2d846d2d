"""Requests and the decoding loop that advances them. This package holds no tensors."""
