"""The entry point of the `forerun` command."""

import os
import sys

from forerun.system.signals import on_stop


def main() -> None:
    # numpy does no matrix products here, and its idle threads would compete with ours.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    received: list[int] = []

    def stop(number: int) -> None:
        # Ending by an exception gives unfinished files their clean-up.
        received.append(number)
        raise KeyboardInterrupt

    on_stop(stop)
    try:
        from forerun.cli.app import run

        status = run(sys.argv[1:])
    except BaseException:  # an extension that is being imported may disguise the interrupt
        if not received:
            raise
    sys.exit(128 + received[0] if received else status)


if __name__ == "__main__":
    main()
