import pytest

from tests.support.leader import Leader


@pytest.fixture
async def leader(nats_server, tmp_path):
    async with Leader(nats_server, tmp_path) as leader:
        yield leader
