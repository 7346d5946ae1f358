"""What happens on one device: sharded models, packing, losses, updates, and who holds the
memory."""
