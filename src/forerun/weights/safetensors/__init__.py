"""Models and drafters in transformers' format."""
