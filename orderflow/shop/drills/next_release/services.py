"""The list of services as the next release has it. Importing this changes the example's topology."""

import os
from pathlib import Path

from orderflow.shop.drills import next_release
from shared.contracts import services
from shared.topology import Topology

_history = Path(os.environ[next_release.HISTORY_VARIABLE])
SERVICES = Topology(
    *(next_release.of(each, _history) if each.name == "warehouse" else each for each in services.SERVICES)
)
