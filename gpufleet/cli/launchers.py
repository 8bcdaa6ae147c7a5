"""Launchers that would run a gang as one separate job on each machine, and the line that makes it one.

A gang's command starts on every machine. torchrun finds the others through variables; these do not.
"""

import os
import re
import shlex
from collections.abc import Iterator

from gpufleet.cli.exits import BadUsage
from schemas.request import JobRequest

# A job that uses one of these tells its machines apart by itself.
_KNOWS_ITS_RANK = re.compile(r"\{(rank|index)\}|NODE_RANK|GPUFLEET_(INDEX|INSTANCE|MACHINE|PEERS)")
_SPELLINGS = {
    "accelerate-launch": "accelerate",
    "accelerate.commands.launch": "accelerate",
    "torch.distributed.run": "torchrun",
    "torch.distributed.launch": "torchrun",
}
# A script's text has no placeholders.
_IN_A_SHELL = {
    "{nodes}": "$NNODES",
    "{rank}": "$NODE_RANK",
    "{master_addr}": "$MASTER_ADDR",
    "{master_port}": "$MASTER_PORT",
}
_LAUNCHERS = ("accelerate", "torchrun", "deepspeed", "mpirun", "mpiexec", "horovodrun")
# What may stand before a launcher: a program that runs the rest, its options, or a variable.
_BEFORE = (
    r"exec|env|time|nice|nohup|stdbuf|then|do|python[0-9.]*|uv|(micro)?mamba|conda|poetry|pixi|run|-.*|\w+=.*"
)
_TAKES_VALUE = ("-n", "--name", "-p", "--prefix")  # the environment of `conda run`
_ONE_MACHINE = r"--standalone|--nnodes=1"
_ACCELERATE_PLACE = r"--(num.machines|machine.rank|main.process.(ip|port)|num.processes)"
_ACCELERATE_MODE = r"--(multi.gpu|use.(deepspeed|fsdp|megatron.lm)|config.file)(=.*)?"


def check_gang(request: JobRequest, shell_code: str) -> None:
    """`request.env` must hold only what the user gave. `shell_code` is what its command has a shell run."""
    if not (request.span or (request.nodes or 1) > 1):
        return
    code = re.sub(r"(?m)^[ \t]*#.*", "", shell_code).replace("\\\n", " ")
    everything = "\n".join([*request.command, *request.env.values(), code])
    for number, words in enumerate([list(request.command), *_simple_commands(code)]):
        if (found := _launcher(words)) and (line := _right_line(request, words, *found, everything)):
            for placeholder, variable in _IN_A_SHELL.items() if number else ():
                line = line.replace(placeholder, variable)
            raise BadUsage(
                f"{found[0]} as written would make a separate run on each machine. For one run, write "
                f"`{line}`; for separate ones, use --count with --max-per-machine 1"
            )


def _simple_commands(code: str) -> Iterator[list[str]]:
    for line in code.splitlines():
        lexer = shlex.shlex(line, posix=True, punctuation_chars=";&|")
        lexer.whitespace_split = True
        try:
            yield from (part.split("\0") for part in re.split(r"\0[;&|]+\0", "\0".join(lexer)))
        except ValueError:  # a quote that goes on in the next line
            continue


def _launcher(words: list[str]) -> tuple[str, int] | None:
    """Its name, and where its own arguments begin."""
    for at, word in enumerate(words):
        name = _SPELLINGS.get(word := os.path.basename(word), word)
        if word == "accelerate":
            return (name, at + 2) if words[at + 1 : at + 2] == ["launch"] else None
        if name in _LAUNCHERS:
            return name, at + 1
        if not (re.fullmatch(_BEFORE, word) or "=" in words[at] or words[at - 1] in _TAKES_VALUE):
            break
    return None


def _right_line(request: JobRequest, words: list[str], name: str, start: int, everything: str) -> str | None:
    """None if the line is right as it is."""
    end = next((at for at in range(start, len(words)) if words[at].endswith(".py")), len(words))
    launcher, options, program = words[:start], words[start:end], words[end:]
    if name == "torchrun":
        kept = _without(options, r"--nnodes", r"--standalone")
        is_alone = re.search(rf"(^| )({_ONE_MACHINE})( |$)", " ".join(options).replace("nnodes ", "nnodes="))
        return _line(*launcher, *kept, *program) if is_alone else None
    knows_rank = _KNOWS_ITS_RANK.search(everything)
    with_torchrun = _line("torchrun", *(program or ["train.py"]))
    if name != "accelerate":
        return None if knows_rank else with_torchrun
    if (knows_rank or "c10d" in everything) and re.search(r"num.machines|config.file", everything):
        return None
    if "--cpu" in options or not (request.gpus or request.vram):
        return f"env ACCELERATE_USE_CPU=true {with_torchrun}"  # or each process would think itself alone
    if request.span:  # accelerate needs as many GPUs on each machine
        return with_torchrun
    processes = (request.nodes or 1) * max(sum(ask.count for ask in request.gpus), 1)
    # Without a mode, accelerate ignores the other machines if this one has a single GPU.
    mode = [] if any(re.fullmatch(_ACCELERATE_MODE, word) for word in options) else ["--multi_gpu"]
    place = f"--num_processes {processes} --num_machines {{nodes}} --machine_rank {{rank}} "
    place += "--main_process_ip {master_addr} --main_process_port {master_port}"
    return _line(*launcher, *mode, *place.split(), *_without(options, _ACCELERATE_PLACE), *program)


def _without(options: list[str], with_value: str, switch: str = "") -> list[str]:
    kept, words = [], iter(options)
    for word in words:
        if re.fullmatch(with_value, word):
            next(words, None)
        elif not re.fullmatch(rf"({with_value})=.*|{switch}", word):
            kept.append(word)
    return kept


def _line(*words: str) -> str:
    return " ".join(word if re.fullmatch(r"[\w{}$@=:./-]+", word) else shlex.quote(word) for word in words)
