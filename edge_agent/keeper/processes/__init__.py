"""Finding a task's processes, and stopping them in order.

It may import `storage`.
"""
