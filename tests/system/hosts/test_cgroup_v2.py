"""Isolation on a kernel with nothing but cgroup v2, for an agent that is root and for one that is not."""

import re

import pytest

from tests.system.hosts.guest import run_script

LIMIT_S = 1200
PYTEST = "/opt/venv/bin/python -m pytest -v --color=no --tb=short --timeout=600 -p no:cacheprovider"
PREPARE = """
set -eu
test "$(stat -f -c %T /sys/fs/cgroup)" = cgroup2fs
chmod -R a+rX /opt/gpufleet
echo "127.0.0.1 localhost $(hostname)" > /etc/hosts
"""
IN_A_UNIT = """
useradd --create-home alice
echo 'alice ALL=(ALL) NOPASSWD: ALL' > /etc/sudoers.d/alice  # for the tests, to start the keeper's unit
loginctl enable-linger alice
for n in 0 1; do mknod -m 666 /dev/nvidia$n c 195 $n; done
sudo -u {user} -H ACCOUNT=alice {pytest} tests/system/hosts/inside_guest.py
"""
IN_THE_ROOT_CGROUP = f"""
modprobe fuse
echo $$ > /sys/fs/cgroup/cgroup.procs
# The test that is left out needs v1's freezer.
{PYTEST} tests/integration/edge_agent/keeper/test_isolation.py -k 'not outlives_sigkill'
"""

pytestmark = pytest.mark.timeout(2 * LIMIT_S)  # the first also builds the machine


def check(script, folder):
    """None may fail, and none may be skipped."""
    output = run_script(PREPARE + script, folder, LIMIT_S)
    assert re.search(r"= \d+ passed(, \d+ deselected)? in ", output), output


@pytest.mark.parametrize("user", ["root", "alice"])
def test_limits_hold_under_a_delegated_unit(user, tmp_path):
    check(IN_A_UNIT.format(user=user, pytest=PYTEST), tmp_path)


def test_the_quick_suites_isolation_tests_pass_on_v2(tmp_path):
    check(IN_THE_ROOT_CGROUP, tmp_path)
