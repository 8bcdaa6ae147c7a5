"""Which job gets room next: admission, fair share, quotas, reservations and bookings.

It may import `jobs`, `model` and `placement`.
"""
