"""What the Ansible roles in deploy/ansible need from gpufleet: credentials and a release.

It may import `local`, `bus` and `schemas`.
"""
