"""The commands that show and manage the fleet as a whole.

They may import `client`, `console` and the views that they start.
"""
