"""The optimizer step: gradient norm, clipping, loss scaling and the update, all without waiting for the device."""
