"""The device and the process of one rank: precision, memory, offload and compilation."""
