"""Where work fits: pure functions of what machines have free and what a job asks for.

It imports only `schemas`, and knows nothing of the fleet's state.
"""
