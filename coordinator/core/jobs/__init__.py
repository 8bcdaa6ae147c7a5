"""How instances and jobs move from one state to the next.

It may import `model` and `placement`.
"""
