"""The environments of archived jobs, which only `retry` needs.

A message in a stream cannot be changed. So an environment is sealed with the key of the day on which its job
was archived. Those keys are records in etcd: deleting one drops that day's values, and a new fleet key has
to seal only them anew.
"""

import zlib
from collections.abc import Mapping

import msgspec
from msgspec.structs import replace

from gpufleet.coordinator.core.model.values import without_values
from gpufleet.coordinator.sealing import Keyring, MissingKey, key_name
from gpufleet.schemas.records import DayKey, Template


def sealed(template: Template, key: DayKey | None) -> Template:
    """The template as it is archived. Without a key, its values are dropped."""
    if key is None or template.env_dropped or not template.request.env:
        return without_values(template)
    clear = zlib.compress(msgspec.json.encode(template.request.env), 1)
    return replace(without_values(template), sealed_env=Keyring({key.name: key.material}).seal(clear))


def opened(template: Template, keys: Mapping[str, DayKey]) -> Template:
    """The template with its values, if their key still exists."""
    if not template.sealed_env or (key := keys.get(key_name(template.sealed_env))) is None:
        return replace(template, sealed_env=b"")
    try:
        clear = zlib.decompress(Keyring({key.name: key.material}).open(template.sealed_env))
    except MissingKey:  # damaged, which should cost only the retry
        return replace(template, sealed_env=b"")
    request = replace(template.request, env=msgspec.json.decode(clear, type=dict[str, str]))
    return replace(template, request=request, env_dropped=False, sealed_env=b"")
