"""The calls into Windows that Python and psutil lack."""
