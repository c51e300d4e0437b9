"""A service whose route and job fail with a caller's value at hand."""

from dataclasses import replace

from shared.topology import Topology
from tests.shared.lab import RECEIVER

SERVICES = Topology(replace(RECEIVER, package=__name__, subscribes_to=()))
