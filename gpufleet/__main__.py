"""The `gpufleet` program. `cli/app.py` does the work."""

import gc
import os


def main() -> None:
    gc.disable()  # imports make many objects and little garbage; `app` turns it on again for the command
    try:
        from gpufleet.cli.app import run

        run()
    except KeyboardInterrupt:  # during the import, or while a stalled reader holds up the last output
        os._exit(130)


if __name__ == "__main__":
    main()
