"""`orderflow bench`: each contender in turn on one throwaway stack. docs/shop/performance.md has the method."""
