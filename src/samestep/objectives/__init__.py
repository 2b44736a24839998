"""Objectives: each turns a head into sums and counts. See `samestep.types.Objective`."""
