"""How routes, handlers and jobs reach the service's settings and what its lifespan has opened."""

from typing import TypeVar

from sqlmodel.ext.asyncio.session import AsyncSession
from starlette.applications import Starlette

T = TypeVar("T")

# The name of the list of resources in a session's `info`.
RESOURCES = "resources"


def resource(holder: AsyncSession | Starlette, kind: type[T]) -> T:
    """The one object of this class among the settings and the values that the lifespan has yielded.

    `holder` is the session of a route, handler or job. A lifespan passes its application, to get the settings.
    """
    known = holder.info.get(RESOURCES, ()) if isinstance(holder, AsyncSession) else holder.state.resources
    found = [each for each in known if isinstance(each, kind)]
    if not found:
        raise LookupError(f"there is no {kind.__name__}: yield it in the lifespan, or give it to `running(resources=)`")
    if len(found) > 1:
        raise LookupError(f"there are {len(found)} of {kind.__name__}: give each a subclass of its own")
    return found[0]
