"""`gpufleet completion`: the script that a shell needs."""

from typing import Annotated

from gpufleet.cli.completion.shells import SHELLS, shell_named
from gpufleet.cli.parameters import Argument


def completion(shell: Annotated[str, Argument(metavar="|".join(SHELLS), help="Your shell.")]) -> None:
    """Print the script that completes commands, flags and names.

    \b
    bash, in ~/.bashrc:   eval "$(gpufleet completion bash)"
    zsh, after compinit:  eval "$(gpufleet completion zsh)"
    fish, in config.fish: gpufleet completion fish | source
    """
    print(shell_named(shell).source(), end="")
