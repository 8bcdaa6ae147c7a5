"""The signal that announces a time limit, as in `USR1@5m`."""

import re
import typing
from typing import Annotated, Any, Literal

from msgspec import Struct

from gpufleet.schemas.fields import Period, parsed

SignalName = Literal["HUP", "INT", "QUIT", "USR1", "USR2", "ALRM", "TERM", "CONT", "URG", "XCPU", "WINCH"]


class Signal(Struct, frozen=True):
    name: SignalName
    before: Period  # how long before the time limit it is sent


def _parse_signal(text: Any) -> Any:
    if isinstance(text, int | float):
        raise ValueError(
            f"give the signal's name and how long before the time limit, such as USR1@5m, not {text}"
        )
    if not isinstance(text, str):
        return text
    if not (found := re.fullmatch(r"(?:SIG)?(\w+) *@(.+)", text.strip(), re.IGNORECASE)):
        raise ValueError(f"{text!r} is not SIGNAL@DURATION, such as USR1@5m")
    if (name := found[1].upper()) not in (names := typing.get_args(SignalName)):
        raise ValueError(f"{found[1]!r} is not one of the signals {', '.join(names)}")
    return {"name": name, "before": found[2]}


TypedSignal = Annotated[Signal, parsed(_parse_signal, type=["object", "string"])]
