"""A place to work for coding agents: a fresh folder, a set-up step and a hidden verifier.

The set-up, the agent and the verifier are steps. Each runs in a new container or sandbox, and all
of its processes have ended before the next begins. Only the kept folders pass from one to the next.
"""
