"""How a command declares its flags and arguments, and how it ends with a status."""

from typer import Argument, Exit, Option

__all__ = ["Argument", "Exit", "Option"]
