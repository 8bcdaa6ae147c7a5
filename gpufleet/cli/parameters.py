"""How a command declares its flags and arguments, and how it ends with a status.

    def logs(tail: Annotated[int | None, Option("--tail", "-n", metavar="N", help="...")] = None) -> None:

A parameter's type is str, int, bool (a switch), Path, a Literal of choices, or a list (repeatable).
A parameter without a default is required. `parser.py` translates these declarations for click.
"""


class Argument:
    """A positional argument. `metavar` is its name in the help, and also decides what Tab offers for it."""

    def __init__(self, *, metavar: str, help: str) -> None:
        self.metavar, self.help = metavar, help


class Option:
    """A flag. Without `names`, the parameter `model_id` becomes `--model-id`."""

    def __init__(
        self,
        *names: str,
        help: str,
        metavar: str | None = None,
        min: int | None = None,
        max: int | None = None,
    ) -> None:
        self.names, self.help, self.metavar, self.min, self.max = names, help, metavar, min, max


class Exit(Exception):
    """Ends the command with this status, and prints nothing."""

    def __init__(self, status: int) -> None:
        self.status = status
