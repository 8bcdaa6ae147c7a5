"""Services: jobs whose instances are kept running, replaced, updated and scaled. Start at `reconcile.py`.

It may import `scheduling`, `jobs`, `model` and `placement`.
"""
