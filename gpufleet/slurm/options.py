"""The options of `sbatch` and `srun`, and a parser that reads them as those programs do."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Literal, NamedTuple

Treatment = Literal["honoured", "ignored", "refused"]


class Known(NamedTuple):
    name: str
    letter: str
    value: str  # "=" if it needs one, "?" if one may be attached, "" for a switch
    treatment: Treatment


Table = Mapping[str, Known]


def _table(**by_treatment: str) -> dict[str, Known]:
    """Each word is `NAME[/LETTER][=|?]`."""
    table = {}
    treatments: tuple[Treatment, ...] = ("honoured", "ignored", "refused")
    for treatment in treatments:
        for word in by_treatment[treatment].split():
            name, _, letter = word.rstrip("=?").partition("/")
            table[name] = Known(name, letter, word[len(word.rstrip("=?")) :], treatment)
    return table


_COMMON = _table(
    honoured="chdir/D= cpus-per-task/c= distribution/m= error/e= exclude/x= exclusive? export= gpu-bind= "
    "gpus/G= gpus-per-node= gpus-per-task= gres= input/i= job-name/J= nodelist/w= nodes/N= ntasks/n= "
    "ntasks-per-node= tasks-per-node= open-mode= output/o= overcommit/O time/t=",
    ignored="account/A= acctg-freq= cluster-constraint= clusters/M= comment= contiguous core-spec/S= "
    "cores-per-socket= cpu-freq= delay-boot= extra= extra-node-info/B= gpu-freq= gres-flags= hint= "
    "licenses/L= mail-type= mail-user= mcs-label= mem-bind= network= no-kill/k? ntasks-per-core= "
    "ntasks-per-socket= oversubscribe/s power= prefer= priority= profile= propagate? qos/q= quiet/Q reboot "
    "reservation= sockets-per-node= spread-job switches= thread-spec= threads-per-core= time-min= tmp= "
    "use-min-nodes verbose/v wckey=",
    refused="bb= bbf= begin/b= container= container-image= container-mounts= deadline= gid= gpus-per-socket= "
    "help/h hold/H nodefile/F= ntasks-per-gpu= test-only tres-per-task= uid= usage version/V",
)
_OF_A_JOB = (
    "constraint/C= cpus-per-gpu= dependency/d= mem= mem-per-cpu= mem-per-gpu= mincpus= nice? partition/p="
)
SBATCH = _COMMON | _table(
    honoured=f"{_OF_A_JOB} array/a= no-requeue requeue signal=",
    ignored="get-user-env? ignore-pbs kill-on-invalid-dep= parsable wait/W wait-all-nodes=",
    refused="batch= export-file= wrap=",
)
SRUN = _COMMON | _table(
    honoured="exact jobid= kill-on-bad-exit/K? label/l mpi= overlap relative/r= unbuffered/u wait/W=",
    ignored=f"{_OF_A_JOB} accel-bind= cpu-bind= cpu_bind= disable-status/X mem_bind= msg-timeout= "
    "quit-on-interrupt signal= slurmd-debug= threads/T=",
    refused="bcast? epilog= het-group= immediate/I? multi-prog no-allocate/Z preserve-env/E prolog= pty "
    "resv-ports? task-epilog= task-prolog= x11?",
)
_OLD_NAMES = {"tasks-per-node": "ntasks-per-node"}


class Option(NamedTuple):
    name: str
    value: str
    at: int  # the position of its first word


class BadOption(ValueError):
    def __init__(self, problem: str, at: int) -> None:
        super().__init__(problem)
        self.at = at


def parse(words: Sequence[str], table: Table) -> tuple[list[Option], int]:
    """The options, and the position of the first word that is none."""
    options: list[Option] = []
    rest = iter(enumerate(words))
    for at, word in rest:
        if word == "--" or word == "-" or not word.startswith("-"):
            return options, at + (word == "--")
        try:
            for known, value in _long(word, table) if word.startswith("--") else _short(word, table):
                if known.treatment == "refused":
                    raise ValueError(f"gpufleet cannot honour --{known.name}")
                if value is None and known.value == "=" and (value := next(rest, (0, None))[1]) is None:
                    raise ValueError(f"--{known.name} needs a value")
                options.append(Option(_OLD_NAMES.get(known.name, known.name), value or "", at))
        except ValueError as error:
            raise BadOption(str(error), at) from None
    return options, len(words)


def _long(word: str, table: Table) -> Iterator[tuple[Known, str | None]]:
    typed, equals, value = word[2:].partition("=")
    names = [typed] if typed in table else sorted(name for name in table if name.startswith(typed))
    if not names:
        raise ValueError(f"--{typed} is not an option that gpufleet knows")
    if len(names) > 1:
        raise ValueError(f"--{typed} could be any of --{', --'.join(names)}")
    if equals and not table[names[0]].value:
        raise ValueError(f"--{names[0]} takes no value")
    yield table[names[0]], value if equals else None


def _short(word: str, table: Table) -> Iterator[tuple[Known, str | None]]:
    for after, letter in enumerate(word[1:], 2):
        if (known := next((each for each in table.values() if each.letter == letter), None)) is None:
            raise ValueError(f"-{letter} is not an option that gpufleet knows")
        yield known, word[after:] or None if known.value else None
        if known.value:
            return
