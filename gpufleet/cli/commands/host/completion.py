"""`gpufleet completion`: the script that a shell needs."""

from importlib import resources
from typing import Annotated

from gpufleet.cli.parameters import Argument
from gpufleet.console.exits import BadUsage

SHELLS = ("bash", "zsh", "fish")


def completion(shell: Annotated[str, Argument(metavar="|".join(SHELLS), help="Your shell.")]) -> None:
    """Print the script that completes commands, flags and names.

    \b
    bash, in ~/.bashrc:   eval "$(gpufleet completion bash)"
    zsh, after compinit:  eval "$(gpufleet completion zsh)"
    fish, in config.fish: gpufleet completion fish | source
    """
    if shell not in SHELLS:
        raise BadUsage(f"there is no completion for {shell!r}; choose one of {', '.join(SHELLS)}")
    print((resources.files("gpufleet.cli.completion") / f"gpufleet.{shell}").read_text(), end="")
