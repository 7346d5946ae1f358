"""What the public package and the others share: child processes, paths and the machine's limits.

It imports no other package of Tandem, so `import tandem` leaves a caller's own `config` alone.
"""
