"""How a keeper is started. It may fork for each task, so it has a Python that holds nothing else."""

import os
import sys

_INSTALL = os.path.dirname(os.path.dirname(os.path.dirname(os.path.abspath(__file__))))
_PROGRAM = (
    "import sys; sys.path.insert(0, sys.argv[1]); "
    "from edge_agent.keeper.main import main; sys.exit(main(sys.argv[2]))"
)


def keeper_command(state_dir: str) -> list[str]:
    return [sys.executable, "-I", "-S", "-X", "utf8", "-c", _PROGRAM, _INSTALL, state_dir]
