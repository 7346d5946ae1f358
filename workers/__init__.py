"""What happens on one device: sharded models, packing, losses, updates and offload."""
