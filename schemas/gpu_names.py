"""Matches a GPU model as someone typed it against the name that NVML gives a card.

A card's name is split into the words of its model, which must all be typed (`3090 ti`), and the rest
(brand, size, form), which may be typed and only narrow the match. No list of cards is involved.
"""

import functools
import math
import re

from gpufleet.schemas.units import GIB

ANY = "any"

_BRANDS = {"nvidia", "geforce", "tesla", "quadro", "grid", "jetson", "gtx", "gt"}
# Words that tell apart models with the same number, such as the 3090 and the 3090 Ti.
_VARIANTS = {"ti", "super", "ada", "pro", "d", "laptop", "mobile"}
_SIZE = re.compile(r"([0-9]+)gb?")


def squash(text: str) -> str:
    """The text in lower case, without spaces or punctuation."""
    return re.sub(r"[\W_]+", "", text.lower())


@functools.lru_cache(maxsize=65536)
def matches(typed: str, name: str, memory: int | None) -> bool:
    """Whether a card is what `typed` asks for: a model, `any`, or alternatives joined by `|`."""
    pattern = _pattern(name, memory)
    return any(choice == ANY or pattern.fullmatch(choice) for choice in map(squash, typed.split("|")))


@functools.lru_cache(maxsize=1024)
def model_of(name: str) -> str:
    """The shortest way to ask for a card, such as `3090ti`."""
    return "".join(_model_words(name))


def _words(name: str) -> list[str]:
    return re.findall(r"[^\W_]+", name.lower())


def _model_words(name: str) -> list[str]:
    words = [word for word in _words(re.sub(r"\(.*?\)", " ", name)) if word not in _BRANDS]
    number = next((word for word in words if re.search("[0-9]", word) and not _SIZE.fullmatch(word)), None)
    if number is None:
        return [word for word in words if not _SIZE.fullmatch(word)] or _words(name)
    return [word for word in dict.fromkeys(words) if word == number or word in _VARIANTS]


@functools.lru_cache(maxsize=1024)
def _pattern(name: str, memory: int | None) -> re.Pattern[str]:
    model, words = _model_words(name), _words(name)
    optional = {"nvidia", *words} - set(model)
    # From Hopper on, the name of an SXM card says HBM3 and not SXM.
    if any(word.startswith(("sxm", "hbm3")) for word in words):
        optional.add("sxm")
    sizes = {int(size[1]) for word in words if (size := _SIZE.fullmatch(word))}
    if memory:
        # NVML reports up to 7% less than the advertised memory, because ECC and the driver take some.
        sizes.update(range(math.ceil(memory / GIB * 0.99), math.floor(memory / GIB * 1.08) + 1)[:64])
    optional.update(f"{size}{unit}" for size in sizes for unit in ("g", "gb", "gi", "gib"))
    filler = "(?:" + "|".join(map(re.escape, sorted(optional))) + "){0,12}"
    return re.compile(filler + filler.join(map(re.escape, model)) + filler)
