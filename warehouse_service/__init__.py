"""Holds the stock, reserves it for orders, and decides every race."""
