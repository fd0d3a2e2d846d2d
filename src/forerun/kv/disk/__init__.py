"""The prefix cache on disk, which outlives a process."""
