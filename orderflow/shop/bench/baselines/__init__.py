"""What orderflow is measured beside. Each runs as a process of its own, on uvloop, and uses no service's code."""

import gc
from importlib.util import find_spec

from orderflow.console import progress
from orderflow.serving import GC_THRESHOLD
from orderflow.shop.bench import workload

TEXTBOOK_GUARANTEES = "one effect, no order"


def installed(package: str) -> bool:
    if not (found := find_spec(package)):
        progress.print(f'  {package} is not installed: pip install ".[peers]"')
    return bool(found)


def ready() -> None:
    """A baseline calls this last before its work. It gets the same garbage collector as orderflow's processes."""
    gc.freeze()
    gc.set_threshold(GC_THRESHOLD)
    print(workload.READY, flush=True)
