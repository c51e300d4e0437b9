// One message, job or dead letter, and what there is to say about a list of them.

import { $, button, buttons, count, element, figure, lazily, note, small, strong, time } from "./dom.js";
import { pauseOf, where } from "./places.js";
import { named, rowButtons } from "./repairs.js";
import { changed, read, renew, search, state } from "./state.js";

const MORE = 100;

export const rowsOf = (reading, place, box) => (reading.value?.items ?? []).map((item) => ({
  ...item, ...where(place), box,
  stale: reading.stale,
  pausedBy: pauseOf(place, { box, type: item.type })?.paused_by,
  isAfterGap: item.state === "waiting" && !item.behind && !item.next_attempt_at && item.waits_for > 0 && !pauseOf(place, { box, type: item.type }),
}));

// Nothing when the list is whole, or when the verdict already says why it is not.
export function doubts(reading, place, what, total) {
  const { value, error, key } = reading;
  if (place.stale) return [];
  if (error) return [note(`Cannot read ${what}. ${error.message}`)];
  if (!value) return [note(`Reading ${what}…`, "quiet")];
  const more = () => { state.wanted[key] = value.items.length + MORE; renew([reading]); };
  return !value.next_cursor ? [] : [element("p", { key, className: "quiet" },
    `${value.items.length} of ${total > value.items.length ? figure(total) : "more"} ${what.replace(/^the /, "")} are shown. `, button("Show more", more))];
}

export function journeyLink(text, label = text) {
  const onclick = (event) => {
    event.preventDefault();
    search(text);
    $("#journey").focus({ preventScroll: true });
    $("#search").scrollIntoView();
  };
  return element("a", { href: `?${new URLSearchParams({ subject: text })}`, onclick }, label);
}

// Why a row that has not failed is not moving, if there is a reason.
export function reason(row) {
  if (row.behind) return ["Waits behind ", journeyLink(row.behind.id, named(row.behind)), `, which is ${row.behind.state}.`];
  if (row.pausedBy && ["waiting", "scheduled", "retrying"].includes(row.state)) return `Its type was paused by ${row.pausedBy}.`;
  return row.isAfterGap && `Waits for #${row.waits_for}, which has not arrived.`;
}

export const article = (properties, title, actions, ...rest) =>
  element("article", properties, element("header", {}, element("p", {}, title), buttons(actions)), rest);

// `content` is called only while it is open.
export function details(key, summary, content) {
  const open = Boolean(state.wanted[key]);
  // The element that a drawing makes only to compare is toggled too, but is never on the page.
  const ontoggle = ({ target }) => { if (target.isConnected) { state.wanted[key] = target.open; changed(); } };
  return element("details", { key: "details", open, ontoggle }, element("summary", {}, summary), open && content());
}

const text = (content) => element("pre", { tabIndex: 0 }, content);

// Lists leave large payloads out. One is fetched while it is open.
function payloadOf({ payload, progress, origin, box, id, peer }) {
  const whole = payload === null && read(box, { id, peer }, Infinity);
  const { payload: data = payload, payload_start: start } = whole.value?.items[0] ?? {};
  if (start) return `${start}…\n\nThe rest is left out, as it is larger than an event may be.`;
  if (whole && !whole.value) return whole.error?.message ?? "Reading…";
  const others = Object.entries({ progress, baggage: origin?.baggage }).filter(([, value]) => ![undefined, "null", "{}"].includes(JSON.stringify(value)));
  return [JSON.stringify(data, null, 2), ...others.map(([name, value]) => `${name}: ${JSON.stringify(value)}`)].join("\n\n");
}

export function row(entry) {
  const { box, id, service, origin } = entry;
  const key = `${entry.peer} ${box} ${id}`;
  const payload = state.wanted[key] && payloadOf(entry);
  const busy = state.outcomes.filter((each) => each.working && each.name.includes(entry.subject ?? entry.key ?? id)).map((each) => each.name);
  const at = (label, moment) => moment && `${label} ${time(moment)}`;
  const error = entry.last_error ?? entry.cause;
  return lazily(key, [entry, payload, busy], () => article(
    { className: `${entry.stale ? "stale" : ""} ${entry.marked ? "marked" : ""}` },
    [strong(entry.state, `state ${entry.state}`), ` in the ${box} of ${service}: `, strong(named(entry))],
    rowButtons(entry),
    small(
      entry.subject && !entry.searched && ["subject ", journeyLink(entry.subject)],
      entry.causedBy ? `caused by ${entry.causedBy}` : origin?.actor && `begun by ${origin.actor}`,
      entry.key && `key ${entry.key}`,
      entry.attempts && count(entry.attempts, "attempt"),
      at(box === "inbox" ? "received" : "written", entry.created_at),
      at("published", entry.published_at),
      at(`replayed${entry.replay_to ? ` to ${entry.replay_to}` : ""}`, entry.replayed_at),
      at("due", ["scheduled", "retrying"].includes(entry.state) && (entry.run_at ?? entry.next_attempt_at)),
      at("finished", entry.finished_at),
      entry.discarded_by && `discarded by ${entry.discarded_by}`,
      `id ${entry.event_id ?? id}`,
    ),
    error && note(error), reason(entry) && note(reason(entry), "warn"),
    entry.mayRepair && details(key, entry.payload === null ? `Payload, ${count(entry.payload_bytes, "byte")}` : "Payload", () => text(payload)),
  ));
}

export function deadLetter(letter) {
  const key = `dead ${letter.message_id}`;
  return lazily(key, [letter, state.wanted[key]], () => article(
    {}, [strong("dead letter", "state failed"), ` of ${count(letter.body_bytes, "byte")}`], [],
    small(`id ${letter.message_id}`, letter.dead_at ? `dead since ${time(letter.dead_at)}` : "time unknown"),
    note(letter.error),
    letter.body !== null && details(key, letter.body_is_cut ? "Body, cut to its first 10,000 bytes" : "Body", () => text(letter.body)),
  ));
}
