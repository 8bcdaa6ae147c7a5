"""The command lines of the keeper and its fork server. Both run Python without `site`, to save memory."""

import os
import sys

import gpufleet

_INSTALL = os.path.dirname(gpufleet.__path__[0])


def keeper_command(state_dir: str) -> list[str]:
    return _python("from gpufleet.edge_agent.keeper.main import main; sys.exit(main(sys.argv[2]))", state_dir)


def fork_server_command() -> list[str]:
    return _python("from gpufleet.edge_agent.keeper.parent.server import serve; serve()")


def _python(program: str, *arguments: str) -> list[str]:
    program = f"import sys; sys.path.insert(0, sys.argv[1]); {program}"
    return [sys.executable, "-I", "-S", "-X", "utf8", "-c", program, _INSTALL, *arguments]
