// One message, job or dead letter.

import { offer } from "./acting.js";
import { article, count, element, note, small, strong, time } from "./dom.js";
import { skipGaps } from "./gaps.js";
import { rowButtons } from "./repairs.js";
import { ask, changed, state } from "./state.js";
import { journeyLink, label, named, why } from "./words.js";

// Lists leave larger payloads out. One is fetched while it is open.
export const PAGE = { limit: 50, payload_limit: 10000 };

export const rowsOf = (page, place, box) => page.items.map((item) => ({ source: `/${place.service}`, ...item, place, box }));

export const whyOf = (row) => row.behind ? ["It comes after ", journeyLink(row.behind.id, named(row.behind)), "."] : why(row.place, row.place.typeOf(row), row);

// `content` is called only while it is open.
export function details(key, summary, content) {
  const open = Boolean(state.open[key]);
  // The element that a drawing makes only to compare is toggled too, but is never on the page.
  const ontoggle = ({ target }) => { if (target.isConnected) { state.open[key] = target.open; changed(); } };
  return element("details", { key: "details", open, ontoggle }, element("summary", {}, summary), open && content());
}

const text = (content) => element("pre", { tabIndex: 0 }, content);

function payloadOf({ payload, progress, origin, box, id, place }) {
  const whole = payload === null && place.read([box, id], () => ask(box, { id, peer: place.peer }), (known) => !known);
  const { payload: data = payload, payload_start: start } = whole.value?.items[0] ?? {};
  if (start) return `${start}…\n\nThe rest is left out, as it is larger than an event may be.`;
  if (whole && !whole.value) return whole.error?.message ?? "Reading…";
  const others = Object.entries({ progress, baggage: origin?.baggage }).filter(([, value]) => ![undefined, "null", "{}"].includes(JSON.stringify(value)));
  return [JSON.stringify(data, null, 2), ...others.map(([name, value]) => `${name}: ${JSON.stringify(value)}`)].join("\n\n");
}

export function row(entry) {
  const { box, id, place, origin, reason } = entry;
  const key = `${place.peer} ${box} ${id}`;
  const at = (what, moment) => moment && `${what} ${time(moment)}`;
  const error = entry.last_error ?? entry.cause;
  return article({ key, className: `${place.stale ? "stale" : ""} ${entry.marked ? "marked" : ""}` },
    [strong(label(reason ?? entry.state), `state ${reason ?? entry.state}`), ` in the ${box} of ${place.service}: `, strong(named(entry))],
    reason === "gap" ? offer(place, "Skip gaps", skipGaps(entry)) : rowButtons(entry),
    small(
      entry.subject && !entry.searched && ["subject ", journeyLink(entry.subject)],
      entry.causedBy ? `caused by ${entry.causedBy}` : origin?.actor && `begun by ${origin.actor}`,
      entry.key && `key ${entry.key}`,
      entry.attempts && count(entry.attempts, "attempt"),
      at(box === "inbox" ? "received" : "written", entry.created_at),
      at("published", entry.published_at),
      at(`replayed${entry.replay_to ? ` to ${entry.replay_to}` : ""}`, entry.replayed_at),
      at("due", reason === "scheduled" && entry.until),
      at("finished", entry.finished_at),
      entry.discarded_by && `discarded by ${entry.discarded_by}`,
      `id ${entry.event_id ?? id}`,
    ),
    error && note(error, entry.is_failing ? "bad" : "quiet"), whyOf(entry) && note(whyOf(entry), "quiet"),
    place.mayRepair && details(key, entry.payload === null ? `Payload, ${count(entry.payload_bytes, "byte")}` : "Payload", () => text(payloadOf(entry))));
}

export const deadLetter = (letter) => article({ key: letter.message_id },
  [strong("dead letter", "state failed"), ` of ${count(letter.body_bytes, "byte")}`], [],
  small(`id ${letter.message_id}`, letter.dead_at ? `dead since ${time(letter.dead_at)}` : "time unknown"),
  note(letter.error),
  letter.body !== null && details(letter.message_id, letter.body_is_cut ? "Body, cut to its first 10,000 bytes" : "Body", () => text(letter.body)));
