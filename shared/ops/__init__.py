"""What an operator sees and does: probes, metrics, the /ops routes and the console."""
