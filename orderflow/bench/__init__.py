"""`orderflow bench`: each contender in turn on one throwaway stack. docs/performance.md has the method."""
