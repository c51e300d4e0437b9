"""All of the command line that is only the example's. `orderflow remove-example` deletes this folder."""
