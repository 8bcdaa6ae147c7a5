"""Slurm's lists of hosts, such as `gpu[01-03,7],login`."""

import itertools
import re

MAX_HOSTS = 65_536


def expand(text: str) -> list[str]:
    hosts: list[str] = []
    for item in re.findall(r"(?:\[[^\[\]]*\]|[^,\s])+", text):
        pieces = re.split(r"\[([^\[\]]*)\]", item)
        if any("[" in piece or "]" in piece for piece in pieces):
            raise ValueError(f"{item!r} has a bracket with no partner")
        choices = [_numbers(piece) if at % 2 else [piece] for at, piece in enumerate(pieces)]
        hosts += map("".join, itertools.islice(itertools.product(*choices), MAX_HOSTS + 1))
        _check_size(len(hosts))
    return hosts


def _numbers(ranges: str) -> list[str]:
    numbers: list[str] = []
    for item in ranges.split(","):
        found = re.fullmatch(r"([0-9]{1,18})(?:-([0-9]{1,18}))?", item)
        if not (found and (span := range(int(found[1]), int(found[2] or found[1]) + 1))):
            raise ValueError(f"{item!r} is not a number or a range, such as 01-04")
        _check_size(len(numbers) + len(span))
        numbers += (str(number).zfill(len(found[1])) for number in span)
    return numbers


def _check_size(hosts: int) -> None:
    if hosts > MAX_HOSTS:
        raise ValueError(f"a list has at most {MAX_HOSTS} hosts")
