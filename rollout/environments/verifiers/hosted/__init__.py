"""What runs in the host, whose Python has verifiers and may lack Tandem's dependencies.

Some modules replace functions of the library, which is why it is pinned to one minor release.
"""
