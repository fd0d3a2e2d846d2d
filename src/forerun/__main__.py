"""The entry point of the `forerun` command."""

import os
import signal
import sys


def main() -> None:
    # numpy does no matrix products here, and its idle threads would compete with ours.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    # Ending by an exception gives unfinished files their clean-up.
    signal.signal(signal.SIGTERM, lambda number, _frame: sys.exit(128 + number))
    try:
        from forerun.cli.app import run

        sys.exit(run(sys.argv[1:]))
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)


if __name__ == "__main__":
    main()
