"""The entry point."""

import gc
import os
import sys


def main() -> None:
    # Our top-level packages have common names. A user's own `schemas.py` or `bus/`, in the working
    # directory or on PYTHONPATH, must not be found first.
    sys.path.insert(0, os.path.dirname(os.path.dirname(os.path.abspath(__file__))))

    gc.disable()  # imports make many objects and little garbage; it is back on before a command runs
    try:
        from gpufleet.cli.app import run

        run()
    except KeyboardInterrupt:  # during the import, or while a stalled reader holds up the last output
        os._exit(130)


if __name__ == "__main__":
    main()
