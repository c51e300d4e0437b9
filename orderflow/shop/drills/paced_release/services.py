"""The list of services as that release has it. Importing this changes the example's topology."""

from dataclasses import replace

from shared.contracts import services
from shared.topology import Topology

SERVICES = Topology(
    *(replace(each, package=__package__) if each.name == "orders" else each for each in services.SERVICES)
)
