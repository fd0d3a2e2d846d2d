"""Requests and the one loop that advances them. It counts tokens and holds no tensors."""
