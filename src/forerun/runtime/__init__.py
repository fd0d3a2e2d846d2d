"""From a config to a loaded engine: choose backends and drafters, plan memory, load, swap."""
