"""The backend that runs transformers' models."""
