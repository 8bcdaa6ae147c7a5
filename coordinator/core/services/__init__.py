"""Services: jobs whose instances are kept running, replaced, updated and scaled.

It may import `scheduling`, `jobs`, `model` and `placement`.
"""
