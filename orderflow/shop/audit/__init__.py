"""`orderflow audit`: reconciles the two databases, and only reads."""
