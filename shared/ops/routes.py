"""Look at messages and jobs, and repair what is stuck. The same routes on every service."""

from fastapi import APIRouter

from . import looking, repairing

router = APIRouter()
router.include_router(looking.router)
router.include_router(repairing.router)
