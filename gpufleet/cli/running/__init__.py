"""What commands share that stay with a running job: its progress, its output and its terminal.

It may import `client` and `console`.
"""
