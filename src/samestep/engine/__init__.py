"""What happens on the device: the step, and the start-up check of the kernels that it uses."""
