"""Packs samples into chunks of usage history, and keeps them on disk until JetStream has them.

It may import `storage`.
"""
