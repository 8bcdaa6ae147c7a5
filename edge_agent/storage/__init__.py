"""The state directory, and files in it that survive a crash or a full disk.

It imports only the standard library and `atomic_file`, because the keeper uses it.
"""
