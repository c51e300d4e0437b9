// What needs an operator, in this service and its peers, each with its repairs.

import { age, count, figure, note, small, strong, time } from "./dom.js";
import { LATE_SECONDS } from "./places.js";
import { groupButtons, letterButtons, pauseButton } from "./repairs.js";
import { article, deadLetter, details, doubts, journeyLink, row, rowsOf } from "./rows.js";
import { readList, state } from "./state.js";
import { work } from "./verdict.js";

const FIRST_ROWS = 20;
const FIRST_LETTERS = 50;
// A look at dead letters rewrites them. So it is repeated slowly, and for a long queue only when its length changes.
const LETTERS_MS = 5000;
const WATCHED_LETTERS = 100;

const card = (place, key, ...rest) => article({ key: `${place.peer} ${key}`, className: place.stale ? "stale" : "" }, ...rest);

function list(place, box, filters, what, total) {
  const reading = readList(box, { ...filters, peer: place.peer }, FIRST_ROWS);
  return [rowsOf(reading, place, box).map(row), doubts(reading, place, what, total)];
}

function failures(place, group) {
  const { box, type, cause, example, failed, retrying } = group;
  const key = `${box} ${type} ${cause}`;
  const stage = retrying ? (failed ? "failing" : "retrying") : "failed";
  const members = () => list(place, box, { type, cause, state: !cause && "failed" }, "the failures", group.count);
  return card(place, key,
    [strong(stage, `state ${failed ? "failed" : "retrying"}`), ` in ${place.service}: `, strong(`${group.isCut ? "at least " : ""}${work(group, group.count)}`)],
    [groupButtons(place, group), pauseButton(place, group)],
    note(example.last_error ?? cause ?? "No error was recorded."),
    small(
      ["for example ", journeyLink(example.subject ?? example.id)],
      `since ${time(group.since)}`,
      failed && retrying && `${figure(failed)} failed, ${figure(retrying)} retrying`,
      group.next_attempt_at && `next attempt ${time(group.next_attempt_at)}`,
    ),
    details(`${place.peer} ${key}`, "Show each", members));
}

const paused = (place, each) => card(place, `paused ${each.box} ${each.type}`,
  [strong("paused", "state warn"), ` in ${place.service}: `, strong(each.type)], pauseButton(place, each),
  small(`by ${each.paused_by}`, `since ${time(each.paused_at)}`, `${figure(each.backlog)} waiting`));

// Work that has not failed and is late all the same. It has no cause to be grouped by.
function late(place) {
  const { outbox, inbox, jobs } = place.status;
  return [
    ["outbox", { state: "pending" }, "unpublished events", outbox.pending, Math.max(outbox.oldest_pending_seconds, outbox.oldest_replay_seconds)],
    ["inbox", { state: "waiting" }, "events that wait to be applied", inbox.waiting, inbox.oldest_waiting_seconds],
    ["jobs", { due: true }, "overdue jobs", null, jobs.oldest_due_seconds],
  ].filter(([, , , , seconds]) => seconds > LATE_SECONDS).map(([box, filters, what, total, seconds]) => card(place, `late ${box}`,
    [strong("late", "state warn"), ` in ${place.service}: `, strong(what)], [],
    small(total && `${figure(total)} in all`, `the oldest for ${age(seconds)}`),
    details(`${place.peer} late ${box}`, "Show each", () => list(place, box, filters, `the ${what}`, total))));
}

function deadLetters(place) {
  const { peer, service, status: { broker: { dead } } } = place;
  // The count misses a letter that a look has in hand. So it may be one short, and only a look can say that all are gone.
  const seen = state.wanted[`${peer} letters`] ?? 0;
  if (!dead && !seen) return null;
  const isWatched = seen <= WATCHED_LETTERS || Math.abs(dead - seen) > 1;
  const reading = readList("dead-letters", { peer }, FIRST_LETTERS, isWatched ? LETTERS_MS : Infinity);
  const { items = [], total = dead ?? seen } = reading.value ?? {};
  state.wanted[`${peer} letters`] = total;
  return (dead || total) && card(place, "dead letters",
    [strong("dead", "state failed"), ` in ${service}: `, strong(count(total, "letter")), " that could not be stored"],
    letterButtons(place, total, items),
    small(reading.at && `as of ${time(reading.at)}`), items.map(deadLetter), doubts(reading, place, "the dead letters", total));
}

export const attention = (places) => places.filter((place) => place.complete).map((place) => [
  place.groups.map((group) => failures(place, group)),
  place.status.outbox.failed && list(place, "outbox", { state: "failed" }, "the events that cannot be sent", place.status.outbox.failed),
  place.types.filter((each) => each.paused_at).map((each) => paused(place, each)),
  late(place),
  deadLetters(place),
]);
