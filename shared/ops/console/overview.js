// The counts, what is stuck, and the chart.

import { $, age, button, count, element, note, time } from "./dom.js";
import { bulkButtons } from "./repairs.js";
import { deadLetter, doubts, row, rowsOf } from "./rows.js";
import { readList, renew, state } from "./state.js";

const FIRST_ROWS = 20;
const FIRST_LETTERS = 50;
const STUCK_AFTER_SECONDS = 10;
const CHART_SECONDS = 900;
// A look at dead letters rewrites them, so it is repeated slowly, and for a long queue only when asked.
const LETTERS_MS = 5000;
const WATCHED_LETTERS = 100;

function card(title, ...rows) {
  const entries = rows.map(([name, value, bad]) =>
    [element("dt", {}, name), element("dd", { className: bad ? "bad" : "" }, String(value ?? "unknown"))]);
  return element("div", { className: "panel" }, element("h2", {}, title), element("dl", {}, entries));
}

const counted = (name, value) => [name, value, value];
const aged = (name, seconds, limit) => [name, seconds === undefined ? null : age(seconds), seconds > limit];

export function flow({ outbox = {}, broker = {}, inbox = {}, jobs = {}, relay } = {}) {
  const connection = broker.connected ? { true: "blocked", false: "up" }[broker.blocked] : relay && !broker.unknown ? "down" : undefined;
  return [
    card("Outbox →", ["pending", outbox.pending], counted("failed", outbox.failed),
      aged("oldest unpublished", outbox.oldest_unpublished_seconds, 60), ["replaying", outbox.replaying],
      ["relay", relay && [relay.mode, relay.stream].filter(Boolean).join(", "), relay?.advice]),
    card("Broker →", ["connection", connection, connection !== "up"],
      ["queued here", broker.queued], counted("dead letters", broker.dead)),
    card("Inbox", ["waiting", inbox.waiting], ["retrying", inbox.retrying], counted("failed", inbox.failed),
      aged("oldest waiting", inbox.oldest_waiting_seconds, 300)),
    card("Jobs", ["scheduled", jobs.scheduled], counted("failed", jobs.failed), aged("oldest due", jobs.oldest_due_seconds, 300)),
  ];
}

function brokerTroubles({ service, broker, relay }) {
  const queues = Object.entries({ ...broker.subscribers, [service]: broker });
  return [
    !broker.connected && `Cannot tell what is in the queues. ${broker.unknown ? "This replica is too busy to ask" : "The broker is not answering"}.`,
    broker.connected && broker.blocked === null && "Cannot tell the state of every queue. The broker has answered only in part.",
    broker.blocked && "The broker is blocked by a memory or disk alarm, and takes no events.",
    ...queues.map(([name, { queued, consumers }]) => queued && !consumers && `${name} is not consuming, and its queue holds ${count(queued, "event")}.`),
    relay.advice,
  ].filter(Boolean).map((text) => note(text));
}

function peerTroubles({ service, reading, status }) {
  const { outbox, inbox, jobs, broker } = status ?? {};
  const late = (seconds, what) => seconds > STUCK_AFTER_SECONDS && `${what} for ${age(seconds)}`;
  const troubles = !status ? [] : [
    outbox.failed + inbox.failed && count(outbox.failed + inbox.failed, "failed message"),
    inbox.retrying && count(inbox.retrying, "retrying message"),
    jobs?.failed && count(jobs.failed, "failed job"),
    broker.dead && count(broker.dead, "dead letter"),
    late(outbox.oldest_pending_seconds, "an event unpublished"),
    late(inbox.oldest_waiting_seconds, "a message waiting"),
    late(jobs?.oldest_due_seconds, "a job due"),
  ].filter(Boolean);
  return [...doubts(reading, `the state of ${service}`), ...troubles.length ? [note(`${service} has ${troubles.join(", ")}.`)] : []];
}

export function stuck([own, ...peers]) {
  if (!own.status) return doubts(own.reading, "what is stuck");
  const { service, outbox, inbox, jobs, broker } = own.status;
  const slow = Math.max(outbox.oldest_pending_seconds, outbox.oldest_replay_seconds) > STUCK_AFTER_SECONDS;
  const lists = [
    ["outbox", "failed", outbox.failed], ["outbox", "pending", slow && outbox.pending],
    ["inbox", "failed", inbox.failed], ["inbox", "retrying", inbox.retrying], ["inbox", "waiting", inbox.waiting],
    ["jobs", "failed", jobs.failed], ["jobs", "retrying", jobs.scheduled > 0], ["jobs", "due", jobs.oldest_due_seconds > STUCK_AFTER_SECONDS],
  ].filter(([, , total]) => total).map(([box, kind, total]) => {
    const reading = readList(box, kind === "due" ? { due: true } : { state: kind }, FIRST_ROWS);
    const what = box === "jobs" ? `the ${kind} jobs` : `the ${kind} messages in the ${box}`;
    return { rows: rowsOf(reading, { box, service }), notes: doubts(reading, what, total), expected: total !== true };
  });
  // By age, whatever the state, so that a row keeps its place when its state changes.
  const rows = [...new Map(lists.flatMap((list) => list.rows).map((each) => [each.box + each.id, each])).values()]
    .sort((a, b) => new Date(a.created_at) - new Date(b.created_at));

  // The count misses a letter that another look has in hand, so only a look may say that the last has gone.
  const seen = state.lettersSeen ?? 0;
  const watched = broker.dead + seen > 0 && (broker.dead <= WATCHED_LETTERS || !seen);
  const letters = readList("dead-letters", {}, FIRST_LETTERS, watched ? LETTERS_MS : Infinity);
  const dead = Math.max(broker.dead, state.lettersSeen = letters.value?.total ?? 0);

  const notes = [
    ...doubts(own.reading, "the counts"), ...brokerTroubles(own.status), ...peers.flatMap(peerTroubles),
    ...lists.flatMap((list) => list.notes), ...doubts(letters, "the dead letters", letters.value?.total),
  ];
  const calm = !notes.length && !rows.length && !dead && !lists.some((list) => list.expected);
  return [
    element("div", { key: "bulk" }, bulkButtons(own.status, dead)),
    element("div", { key: "notes" }, notes, calm && note("Nothing is stuck.", "")),
    rows.map(row),
    dead > WATCHED_LETTERS && letters.at && element("p", { key: "look" }, `Dead letters as of ${time(letters.at)}. `,
      button("Look again", () => renew([letters]), letters.loading)),
    rowsOf(letters).map(deadLetter),
  ];
}

export function drawChart({ value, at }) {
  if (value && at !== state.samples.at(-1)?.at) {
    const sample = { at, unpublished: value.outbox.oldest_unpublished_seconds, waiting: value.inbox.oldest_waiting_seconds };
    state.samples = [...state.samples.filter((each) => at - each.at <= CHART_SECONDS * 1000), sample];
  }
  const { samples } = state;
  const top = Math.max(10, ...samples.flatMap((sample) => [sample.unpublished, sample.waiting]));
  const span = Math.max(20000, Date.now() - samples[0]?.at || 0);
  for (const series of ["unpublished", "waiting"]) {
    // A pause between samples breaks the line, so that an outage is not drawn as calm.
    const steps = samples.map((sample, index) => (sample.at - samples[index - 1]?.at < 5000 ? "L" : "M")
      + `${(sample.at - samples[0].at) * 300 / span} ${100 - 100 * sample[series] / top}`);
    $(`#chart .${series}`).setAttribute("d", steps.join(""));
  }
  $("#scale").textContent = samples.length ? `0 to ${age(top)}, over ${age(span / 1000)}` : "";
}
