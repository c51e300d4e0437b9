"""The list of drills. A drill is a function named for its fault, which the first line of its docstring describes."""

from collections.abc import Callable
from dataclasses import dataclass
from importlib import import_module

from orderflow.shop.drills.scene import PLENTY, Scene

_MODULES = (
    "crashes",
    "outages",
    "routing",
    "messages",
    "races",
    "recovery",
    "overload",
    "jobs",
    "joining",
    "releases",
    "strain",
    "cdc",
    "topologies",
    "chaos",
)

Script = Callable[[Scene], None]


@dataclass(frozen=True)
class Drill:
    name: str
    fault: str
    script: Script
    # Too long for the tests, or leaves the servers changed for good.
    slow: bool

    def run(self, scene: Scene) -> None:
        """Every drill begins with plenty of what `Scene.place` orders by default."""
        scene.stock(MUG=PLENTY)
        self.script(scene)


_drills: list[Drill] = []


def drill(*, slow: bool = False) -> Callable[[Script], Script]:
    def register(script: Script) -> Script:
        fault = (script.__doc__ or "").partition("\n")[0].rstrip(".")
        _drills.append(Drill(script.__name__.replace("_", "-"), fault, script, slow))
        return script

    return register


def all_drills() -> dict[str, Drill]:
    modules = [import_module(f"{__package__}.{name}").__name__ for name in _MODULES]
    return {each.name: each for each in sorted(_drills, key=lambda each: modules.index(each.script.__module__))}
