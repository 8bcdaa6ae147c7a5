"""Points out what is allowed in a request, but is most likely a mistake that would waste a run."""

import re
from collections.abc import Iterator

from gpufleet.schemas.inputs.request import JobRequest


def likely_slips(request: JobRequest) -> Iterator[str]:
    texts = [*request.command, *request.env.values()]
    # Without the shell's `${name}` and the escaped `{{name}}`.
    texts = [re.sub(r"\$\{+[^{}]*\}|\{\{[^{}]+\}\}", "", text) for text in texts]
    marks = [f"{{{key}}}" for key in request.grid]
    if unused := [mark for mark in marks if not any(mark in text for text in texts)]:
        yield f"no argument or --env holds {', '.join(unused)}, so the elements do not get those values"
    for key, values in request.grid.items():
        if len(values) == 1 and (ends := re.fullmatch(r"\{?(\d+)(?:-|:|\.\.)(\d+)\}?", values[0])):
            yield f"{key} has the one value {values[0]}; for a range, write {key}={ends[1]}..{ends[2]}"
        if not values[-1]:
            yield f"the last value of {key} is empty; if that is not meant, drop its comma"
    flags = {word.partition("=")[0] for word in request.command}
    if "--gpus" in flags and not (request.gpus or request.vram):
        yield f"no GPU is booked: a --gpus after {request.command[0]!r} goes to that program"
