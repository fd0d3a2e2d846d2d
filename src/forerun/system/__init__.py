"""All that depends on the operating system: cores, memory, files and processes."""
