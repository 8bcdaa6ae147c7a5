"""Samples the machine at each interval, and publishes the samples. Start at `observer.py`.

It may import `gpus`, `history`, `keeper`, `core` and `storage`.
"""
