"""Sees claimed work through: one call, one verdict, and its record if the token still holds.

Success is recorded in the call's own transaction (call.py). Every other verdict is recorded here, afterwards, and
`outcome_of` says what follows from each.
"""

import asyncio
import random
import time
from collections.abc import Awaitable, Callable, Sequence
from contextlib import nullcontext, suppress
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

from ..origin import begin_call
from ..telemetry import logs, tracing
from ..telemetry.errors import describe, describe_in_full
from ..telemetry.logs import log
from . import claims, work_types
from .call import Around, Call
from .claims import MAX_DEATHS, Claim, Outcome
from .pool import WorkPool
from .queue import Queue
from .verdicts import BreaksContract, CannotHandle, Failure, HandBack, PauseType
from .work import AHEAD_SECONDS

# The pause after an outage, and the time for which work is left to another release.
PAUSE_SECONDS = 1
# The pause after a setback doubles with each one in a row, up to this.
MAX_SETBACK_PAUSE_SECONDS = 30

R = TypeVar("R")
Claims = Sequence[Claim[Any]]


def handed_back(claim: Claim[Any]) -> Outcome:
    """The row is left as if it had not been claimed."""
    attempts, setbacks = claim.attempts, claim.setbacks
    return Outcome(
        "retrying" if attempts or setbacks else "waiting", attempts, None, None, setbacks, claim.open_runs - 1
    )


def outcome_of(queue: Queue[Any], claim: Claim[Any], failure: Failure) -> Outcome:
    """Only the code's own faults use attempts. In every case, nothing that the call wrote has stayed."""
    error, attempts = describe_in_full(failure.error), claim.attempts
    match failure.kind:
        case "raised" | "timed out" if attempts + 1 < claim.work.attempts:
            # The jitter spreads out work that failed together.
            factor, most = queue.back_off
            return Outcome("retrying", attempts + 1, error, min(factor**attempts, most) * random.uniform(0.9, 1))
        case "raised" | "timed out" | "refused":
            # "refused" is CannotHandle, a payload that breaks its contract, or a COMMIT round the session.
            return Outcome("failed", attempts + 1, error)
        case "died":
            return Outcome("failed", attempts + claim.deaths_alone, error)
        case "contention" | "outage":
            # A locked row, a deadlock or a serialization failure, after which it pauses for as long as the call
            # took; or a lost connection. The jitter parts calls that would otherwise meet again.
            first_pause = failure.seconds if failure.kind == "contention" else PAUSE_SECONDS
            pause = min(first_pause * 2 ** min(claim.setbacks, 20), MAX_SETBACK_PAUSE_SECONDS)
            return Outcome("retrying", attempts, error, pause * random.uniform(1, 1.2), claim.setbacks + 1)
        case "postponed":
            return Outcome("retrying", attempts, error, failure.seconds)
        case "handed back":
            return handed_back(claim)


class Executor:
    def __init__(self, pool: WorkPool, around: Around | None) -> None:
        self._pool, self._around = pool, around
        self._recording = asyncio.Lock()

    async def see_through(self, queue: Queue[Any], claimed: Claims, *, is_part: bool = False) -> None:
        first, work = claimed[0], claimed[0].work
        try:
            async with asyncio.timeout(None if is_part or first.is_suspect else 2 * AHEAD_SECONDS):
                await work.slots.acquire()
        except TimeoutError:
            # Its type has become slow. Another replica may have a slot, and a job may have been cancelled since.
            work.note_pace(AHEAD_SECONDS)
            await self._record(queue, claimed, Failure("handed back", HandBack("it waited too long for a slot")))
            return
        try:
            if first.deaths_alone >= min(work.attempts, MAX_DEATHS):
                failure: Failure | None = Failure("died", CannotHandle("the process died each time that this ran"))
            elif any(claim.type in queue.types.stopped for claim in claimed):
                failure = Failure("handed back", HandBack("its type was paused"))
            elif failure := await self._call(queue, claimed):
                # Before the slot is free, so that the next call does not start.
                await self._stop_type_if_asked(queue, claimed, failure)
        finally:
            work.slots.release()
        if failure is None:
            queue.report_done(claimed)
        elif len(claimed) > 1 and not await self._is_true_of_all(queue, failure):
            # Nobody is blamed for a list. It is split until the claim at fault is alone.
            # After a time-out, halving would wait for the slow one again at every step.
            size = 1 if failure.kind == "timed out" else (len(claimed) + 1) // 2
            parts = (claimed[start : start + size] for start in range(0, len(claimed), size))
            await asyncio.gather(*(self.see_through(queue, part, is_part=True) for part in parts))
        else:
            if isinstance(failure.error, BreaksContract):
                # It is left to another release, if one is running whose class for the type differs from ours.
                await self._wait_out_outage(queue.types.read)
                if first.type in queue.types.in_two_versions:
                    failure = Failure("postponed", failure.error, PAUSE_SECONDS)
            await self._record(queue, claimed, failure)

    async def _call(self, queue: Queue[Any], claimed: Claims) -> Failure | None:
        async def code() -> None:
            origins = [claim.origin.while_running(claim.own_id, claim.subject) for claim in claimed]
            # The code's own log lines have the origin too.
            logs.bound.set(begin_call(call.session, origins).fields())
            argument = queue.prepare(call.session, claimed, origins)
            with nullcontext() if work.size else tracing.within(claimed[0].span):
                await call.inside_around(partial(work.function, call.session, argument))

        work, started = claimed[0].work, time.monotonic()
        for claim in claimed if tracing.is_on() else ():
            claim.span = queue.span_of(claim)
        call = Call(claimed, queue.table, self._pool, self._pool.turns, self._around)
        failure = await call.make(code)
        if failure and failure.kind == "timed out" and queue.database.stalled_at > started:
            # The scheduler's own statements stood still too, so the call has not had its time.
            failure = Failure("outage", ConnectionError("the database did not answer"))
        work.note_pace(took := time.monotonic() - started)
        for name in {claim.type for claim in claimed}:
            # Only a registered type becomes a label, as anyone who can publish can make up others.
            label = name if name in queue.work else "other"
            queue.durations.labels(label, failure.kind if failure else "done").observe(took)
        if failure and failure.kind == "timed out" and not work.size:
            failure.error.args = (f"{failure.error}{queue.advice_on_time_out}",)
        tracing.end([claim.span for claim in claimed], failure.error if failure else None)
        return replace(failure, seconds=took) if failure and failure.kind == "contention" else failure

    async def _is_true_of_all(self, queue: Queue[Any], failure: Failure) -> bool:
        """Whether no part of a list would fare better. If one has lost its lease, the others are claimed anew."""
        if failure.kind == "outage":
            # One member's own statement may have broken the connection.
            with suppress(Exception):
                return not await queue.database.query("SELECT 1")
        return failure.kind in ("outage", "handed back") or failure.holds_type

    async def _stop_type_if_asked(self, queue: Queue[Any], claimed: Claims, failure: Failure) -> None:
        if failure.holds_type:
            for claim in {claim.type: claim for claim in claimed}.values():
                await self._wait_out_outage(partial(queue.hold, claim, failure.seconds))
        elif isinstance(failure.error, PauseType) and len(claimed) == 1:
            why = describe_in_full(failure.error)
            await self._wait_out_outage(partial(work_types.pause, queue.database, queue.kind, claimed[0].type, why))
        else:
            return
        await self._wait_out_outage(queue.types.read)

    async def _record(self, queue: Queue[Any], claimed: Claims, failure: Failure) -> None:
        outcomes = {claim: outcome_of(queue, claim, failure) for claim in claimed}
        was_ours = await self._wait_out_outage(partial(claims.give_back, queue.database, queue.table, outcomes))
        for claim, outcome in outcomes.items():
            fields, used = queue.log_fields(claim), outcome.attempts - claim.attempts
            what = f"{queue.noun} {outcome.state}"
            if not was_ours:
                log.info(f"{queue.noun} was finished, repaired or taken over while this call ran", **fields)
            elif used:
                queue.failures.inc(used)
                log.error(what, failure.error, attempts=outcome.attempts, **fields)
            elif outcome.error:
                log.warning(what, attempts=outcome.attempts, error=describe(failure.error), **fields)
            else:
                log.info(f"{queue.noun} handed back", cause=describe(failure.error), **fields)

    async def _wait_out_outage(self, step: Callable[[], Awaitable[R]]) -> R:
        """A verdict that was not recorded would look like a death. Only one at a time tries."""
        while True:
            async with self._recording:
                try:
                    return await step()
                except Exception as error:
                    log.debug("a verdict waits for the database", error=describe(error))
                    await asyncio.sleep(PAUSE_SECONDS)
