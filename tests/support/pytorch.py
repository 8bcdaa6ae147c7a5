"""Where the tests find PyTorch: beside $TORCH_PYTHON, or where `./run test-torch` installs it."""

import os
from pathlib import Path

from tests.support.checkout import CHECKOUT

PYTHON = Path(os.environ.get("TORCH_PYTHON") or CHECKOUT / ".venv-torch/bin/python")


def torch_env():
    """The variables with which `python`, `torchrun` and `accelerate` are those of that environment."""
    assert PYTHON.with_name("torchrun").exists(), f"no torchrun beside {PYTHON}; use ./run test-torch"
    return {"PATH": f"{PYTHON.parent.absolute()}:{os.environ['PATH']}"}
