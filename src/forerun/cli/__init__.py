"""The `forerun` command."""
