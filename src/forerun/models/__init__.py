"""From a model's config to a description of its layers."""
