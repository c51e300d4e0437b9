"""The command line. `cli.py` runs the services; the rest is tooling for the example."""
