"""Worker processes, so that work which crashes or stalls fails only the request behind it."""
