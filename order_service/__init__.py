"""Takes orders, and follows what the warehouse decides about them."""
