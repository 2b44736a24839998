"""A stand-in for CUDA that computes nothing. README.md in this folder says what it can and cannot show."""
