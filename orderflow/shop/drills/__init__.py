"""Faults caused from outside, on real servers and processes. `orderflow drill` and the tests both run these."""
