"""Waiting for another process."""

import time

import psutil


def until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.02)
    return result


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def kill_itself(*_):
    """For a worker, which imports this light module within its limit of time."""
    psutil.Process().kill()
