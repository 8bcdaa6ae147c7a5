"""The commands that submit jobs, show them and change them.

They may import `client` and `console`.
"""
