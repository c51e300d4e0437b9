// One subject's events and jobs in this service and its peers, cause before effect, and what holds it up.

import { briefly, element, note, secondsBetween, time } from "./dom.js";
import { PAGE, row, rowsOf, whyOf } from "./rows.js";
import { ask } from "./state.js";
import { label, listLink, named } from "./words.js";

// A published event is on its way for this long.
const DELIVERY_SECONDS = 10;
const BOXES = ["outbox", "inbox", "jobs"];
const SHOWN_FINDINGS = 3;
const LEVELS = ["bad", "warn", "quiet"];

// A reply is written before its cause's inbox row, but after the start of their transaction, which `finished_at` gives.
// That needs no two clocks to agree. A row that was stored first and applied later has only its producer's time.
function happened({ box, created_at: created, finished_at: finished, time: sent }) {
  const micros = (moment) => Math.floor(Date.parse(moment) / 1000) * 1e6 + (moment.match(/\.\d+/)?.[0] ?? 0) * 1e6;
  const [stored, began, written] = [created, finished ?? created, sent ?? created].map(micros);
  return box !== "inbox" ? stored : began < stored ? began : Math.min(stored, written);
}

// A step is a job, or an event's outbox row and then its inbox rows.
// Each source's events keep their sequence, and time merges them.
function inOrder(rows) {
  const steps = [...Map.groupBy(rows, (each) => `${each.source} ${each.event_id ?? each.id}`).values()].map((same) => ({
    ...same[0],
    at: happened(same.find((each) => !each.place.peer) ?? same[0]),
    rows: same.toSorted((a, b) => (b.box === "outbox") - (a.box === "outbox")),
  }));
  const lanes = [...Map.groupBy(steps, (each) => each.sequence ? each.source : each.id).values()];
  for (const lane of lanes) lane.sort((a, b) => a.sequence - b.sequence || a.at - b.at);
  return steps.map(() => lanes.filter((lane) => lane.length).sort((a, b) => a[0].at - b[0].at)[0].shift());
}

// A finding is [level, text].
function findingOf(each) {
  const { box, place, reason } = each;
  if (each.state === "discarded") {
    const lost = { outbox: "was never sent", inbox: "was never applied", jobs: "never finished" }[box];
    return ["bad", `${named(each)} was discarded in ${place.service}${each.discarded_by ? ` by ${each.discarded_by}` : ""}, so it ${lost}.`];
  }
  if (!reason || reason === "scheduled" || each.behind) return null;
  const sentences = [`${named(each)} ${reason === "failed" ? "has" : "is"} ${label(reason)} in the ${box} of ${place.service}.`, whyOf(each), each.is_failing && briefly(each.last_error ?? each.cause)];
  return [each.is_failing || reason === "gap" ? "bad" : "warn", sentences.filter(Boolean).join(" ")];
}

function undelivered(sent, rows, places) {
  const producer = sent.place;
  return Object.entries(producer.status.subscribers)
    .filter(([service, topics]) => topics.includes(sent.type.split(".")[0]) && !rows.some((each) => each.event_id === sent.id && each.place.service === service))
    .map(([service]) => {
      if (!places.find((place) => place.service === service)?.isWhole) return ["warn", `Whether ${service} has ${named(sent)} is not known.`];
      if (secondsBetween(sent.published_at, producer.activity.now) < DELIVERY_SECONDS) return ["quiet", `${named(sent)} is on its way to ${service}.`];
      return ["bad", `${service} does not have ${named(sent)}. It is in the queue, or lost, or older than ${service} keeps.`];
    });
}

// One after another, so that they take only one of the browser's connections.
async function pagesOf({ peer }, filter) {
  const pages = [];
  for (const box of BOXES) pages.push([box, await ask(box, { ...filter, ...PAGE, peer })]);
  return pages;
}

function withRows(place, filter) {
  const { value: pages, error } = place.status ? place.read(filter, () => pagesOf(place, filter)) : {};
  const doubt = error ? note(`Cannot read ${place.service}. ${error.message}`) : !pages && note(`Looking in ${place.service}…`, "quiet");
  const cuts = (pages ?? []).filter(([, page]) => page.next_cursor).map(([box, page]) =>
    note([`The ${box} of ${place.service} has more. `, listLink(place, { box }, { ...filter, cursor: page.next_cursor }, "See the rest")], "quiet"));
  const rows = (pages ?? []).flatMap(([box, page]) => rowsOf(page, place, box));
  return { ...place, rows, notes: doubt && !place.stale ? [doubt] : cuts, isWhole: !doubt && !cuts.length && !place.stale };
}

function verdict(text, steps, places) {
  const rows = steps.flatMap((step) => step.rows);
  const findings = rows.flatMap((each) => each.state === "published" ? undelivered(each, rows, places) : [findingOf(each)].filter(Boolean))
    .sort(([a], [b]) => LEVELS.indexOf(a) - LEVELS.indexOf(b));
  const seen = places.filter((place) => place.isWhole).map((place) => place.service).join(" or ");
  const unseen = [...places.filter((place) => place.stale).map((place) => place.service), ...places[0].unwatched].join(" and ");
  const first = rows.find((each) => each.origin?.actor);
  const isCalm = !findings.length && places[0].isWhole && !places.some((place) => place.notes.length);
  return [
    findings.slice(0, SHOWN_FINDINGS).map(([level, finding]) => note(finding, level)),
    findings.length > SHOWN_FINDINGS && note(`And ${findings.length - SHOWN_FINDINGS} more.`, "quiet"),
    isCalm && (rows.length ? note(`Nothing of it is held up in ${seen}.`, "good")
      : note(`Nothing in ${seen} matches “${text}”. Only a whole subject, id or job key matches: not a part of one, and no name in a payload.`, "")),
    unseen && note(`What ${unseen} may have of it cannot be read from here.`, "quiet"),
    first && note(`Begun by ${first.origin.actor} at ${time(first.time ?? first.created_at)}.`, "quiet"),
    places.map((place) => place.notes),
  ];
}

export function journey(text, services) {
  const finds = services.map((place) => place.read(["find", text], () => ask("find", { text, peer: place.peer })));
  if (text.length > 255 || finds[0].error?.refused) return note("That is not a subject or an id, which is one line of at most 255 characters.");
  const found = finds.map((reading) => reading.value).find((each) => each?.subject ?? each?.id);
  if (!found && finds.some((reading) => !reading.value && reading.loading && !reading.stale)) return note("Looking…", "quiet");
  const filter = found && !found.subject ? { id: found.id } : { subject: found?.subject ?? text };
  const places = services.map((place) => withRows(place, filter));
  const steps = inOrder(places.flatMap((place) => place.rows));
  const names = new Map(steps.map((step) => [step.event_id ?? step.id, named(step)]));
  return [
    element("div", { key: "verdict", className: "verdict" }, verdict(text, steps, places)),
    steps.flatMap((step) => step.rows).map((each) =>
      row({ ...each, searched: true, marked: each.id === found?.id, causedBy: names.get(each.origin?.causation_id) })),
  ];
}
