"""Sizes and durations."""

import pytest

from gpufleet.schemas.units import GIB, MIB, format_duration, format_size, parse_duration, parse_size, plural


@pytest.mark.parametrize(
    ("text", "size"),
    [(text, 16 * GIB) for text in ("16G", "16g", "16GB", "16Gi", "16 GiB", " 16gb ")]
    + [("512m", 512 * MIB), ("1024B", 1024), ("1.5K", 1536), (".5T", 512 * GIB)],
)
def test_sizes_are_binary(text, size):
    assert parse_size(text) == size


@pytest.mark.parametrize(
    ("text", "seconds"),
    [
        ("90s", 90),
        ("1h30m", 5400),
        ("1h 30m", 5400),
        ("2d", 172800),
        ("12:00:00", 43200),
        ("250ms", 0.25),
        ("2-12:00:00", 216000),
        ("1.5 Hours", 5400),
        ("0s", 0),
    ],
)
def test_durations(text, seconds):
    assert parse_duration(text) == seconds


@pytest.mark.parametrize(
    ("parse", "text", "hint"),
    [(parse_size, "16", "16G"), (parse_duration, "30", "30s"), (parse_duration, "12:00", "12:00:00")]
    + [(parse_size, text, "not a size") for text in ("", "G", "-1G", "1,5G", "16X", "1e3G", "16G2")]
    + [(parse_duration, text, "not a duration") for text in ("", "-1h", "1h30", "1y", "1:60:00", "h")],
)
def test_what_is_unclear_is_refused_with_a_hint(parse, text, hint):
    with pytest.raises(ValueError, match=hint):
        parse(text)


@pytest.mark.parametrize(
    ("write", "value", "text"),
    [
        (format_size, 0, "0B"),
        (format_size, 1536, "1.5K"),
        (format_size, 80 * GIB, "80G"),
        (format_duration, -3, "0s"),
        (format_duration, 2.5, "2.5s"),
        (format_duration, 59.7, "1m"),
        (format_duration, 5430, "1h30m"),
        (format_duration, 86460, "1d"),
    ],
)
def test_values_are_written_short(write, value, text):
    assert write(value) == text


@pytest.mark.parametrize(
    ("count", "text"), [(1, "1 GPU"), (2.0, "2 GPUs"), (0.1 + 0.2, "0.3 GPUs"), (1234567, "1234567 GPUs")]
)
def test_counts_are_written_in_full(count, text):
    assert plural(count, "GPU") == text
