"""The entry point."""

import gc
import os


def main() -> None:
    gc.disable()  # imports make many objects and little garbage; it is back on before a command runs
    try:
        from gpufleet.cli.app import run

        run()
    except KeyboardInterrupt:  # during the import, or while a stalled reader holds up the last output
        os._exit(130)


if __name__ == "__main__":
    main()
