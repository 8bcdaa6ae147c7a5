"""Runs Slurm batch scripts: `translation` makes a request of one, and `node` runs it. See docs/slurm.md.

The coordinator and the agent know only that a job has a runner.
"""
