"""What a leader knows: the stored records, and what it derives from them.

It may import `placement`.
"""
