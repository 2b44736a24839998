"""The update: gradient norm, clipping, loss scaling and the optimizer, all without asking the device."""
