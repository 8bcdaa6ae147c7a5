"""Finding a task's processes, signalling them, and stopping them in order.

It may import `storage`.
"""
