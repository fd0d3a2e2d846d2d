"""Runs several engines on Ray Serve, behind the same routes as a single engine."""
