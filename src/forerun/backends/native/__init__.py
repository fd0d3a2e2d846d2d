"""The backend on our own CPU kernels."""
