"""What a leader knows: the stored records (`state.py`), and what it derives from them (`fleet.py`).

It may import `placement`.
"""
