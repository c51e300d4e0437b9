// One subject's events and jobs in this service and its peers, cause before effect, and what holds it up.

import { briefly, element, note, secondsBetween, time } from "./dom.js";
import { LATE_SECONDS } from "./places.js";
import { named } from "./repairs.js";
import { doubts, reason, row, rowsOf } from "./rows.js";
import { read, readList } from "./state.js";

const FIRST = 50;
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
    at: happened(same.find((each) => !each.peer) ?? same[0]),
    rows: same.toSorted((a, b) => (b.box === "outbox") - (a.box === "outbox")),
  }));
  const lanes = [...Map.groupBy(steps, (each) => each.sequence ? each.source : each.id).values()];
  for (const lane of lanes) lane.sort((a, b) => a.sequence - b.sequence || a.at - b.at);
  return steps.map(() => lanes.filter((lane) => lane.length).sort((a, b) => a[0].at - b[0].at)[0].shift());
}

const isLate = (moment, place) => secondsBetween(moment, place.activity?.now ?? Date.now()) > LATE_SECONDS;

// A finding is [level, text].
function findingOf(each, place) {
  const is = `${named(each)} ${each.state === "failed" ? "has" : "is"} ${each.state} in the ${each.box} of ${each.service}.`;
  if (each.behind || ["published", "processed", "ignored", "done", "cancelled"].includes(each.state)) return null;
  if (each.state === "discarded") {
    const lost = { outbox: "was never sent", inbox: "was never applied", jobs: "never finished" }[each.box];
    return ["bad", `${named(each)} was discarded in ${each.service}${each.discarded_by ? ` by ${each.discarded_by}` : ""}, so it ${lost}.`];
  }
  if (each.state === "failed") return ["bad", `${is} It waits for an operator to retry or discard it.`];
  if (reason(each)) return ["bad", `${is} ${reason(each)}`];
  if (each.cause) return ["bad", `${is} Its last attempt failed: ${briefly(each.last_error ?? each.cause)}`];
  if (each.state === "scheduled" && !isLate(each.run_at, place)) return null;
  const waitsFor = each.box === "outbox" ? "It waits for the relay and the broker." : "It is overdue.";
  return each.state !== "running" && isLate(each.run_at ?? each.replayed_at ?? each.created_at, place) ? ["bad", `${is} ${waitsFor}`] : ["quiet", is];
}

// A subscriber has applied an event if it has answered that one or, as they are applied in order, a later one.
function wasAnswered(sent, subscriber, rows) {
  const causes = rows.filter((each) => each.source === `/${subscriber}`).map((each) => each.origin?.causation_id);
  return rows.some((each) => each.box === "outbox" && each.source === sent.source && causes.includes(each.id)
    && (each.id === sent.id || (sent.sequence && each.sequence > sent.sequence)));
}

function undelivered(sent, rows, places) {
  const producer = places.find((place) => place.peer === sent.peer);
  if (!producer.status) return [["warn", `Whether ${named(sent)} has arrived is not known.`]];
  return Object.entries(producer.status.subscribers)
    .filter(([service, topics]) => topics.includes(sent.type.split(".")[0]) && !wasAnswered(sent, service, rows)
      && !rows.some((each) => each.event_id === sent.id && each.service === service))
    .map(([service]) => {
      const queue = producer.status.broker.subscribers[service];
      const isIdle = queue?.consumers === 0 && queue.queued > 0;
      const idle = isIdle ? ` ${service} is not consuming, so it may be in its queue.` : "";
      if (!places.find((place) => place.service === service)?.isWhole) {
        return [isIdle ? "bad" : "warn", `${named(sent)} was published. Whether ${service} has it is not known.${idle}`];
      }
      if (!isIdle && !isLate(sent.published_at, producer)) return ["quiet", `${named(sent)} is on its way to ${service}.`];
      return ["bad", `${named(sent)} was published, and ${service} does not have it.${idle || ` It is in the queue, or lost, or older than ${service} keeps.`}`];
    });
}

function withRows(place, filter) {
  const lists = ["outbox", "inbox", "jobs"].map((box) => ({ box, reading: readList(box, { ...filter, peer: place.peer }, FIRST) }));
  const isReading = !place.stale && lists.some(({ reading }) => !reading.value && !reading.error);
  const notes = isReading ? [note(`Looking in ${place.service}…`, "quiet")]
    : lists.flatMap(({ box, reading }) => doubts(reading, place, `the rows in the ${box} of ${place.service}`));
  const rows = lists.flatMap(({ box, reading }) => rowsOf(reading, place, box)).map((each) => ({ source: `/${place.service}`, ...each }));
  return { ...place, notes, rows, isWhole: !notes.length && !place.stale };
}

function verdict(text, steps, places) {
  const rows = steps.flatMap((step) => step.rows);
  const findings = rows.flatMap((each) => each.state === "published" ? undelivered(each, rows, places)
    : [findingOf(each, places.find((place) => place.peer === each.peer))].filter(Boolean))
    .filter(([, finding], index, all) => all.findIndex(([, other]) => other === finding) === index)
    .sort(([a], [b]) => LEVELS.indexOf(a) - LEVELS.indexOf(b));
  const seen = places.filter((place) => place.isWhole).map((place) => place.service).join(" or ");
  const unseen = [...places.filter((place) => place.stale).map((place) => place.service), ...places[0].unwatched].join(" and ");
  const first = rows.find((each) => each.origin?.actor);
  const isCalm = !findings.length && places[0].isWhole && !places.some((place) => place.notes.length);
  return [
    findings.slice(0, SHOWN_FINDINGS).map(([level, finding]) => note(finding, level)),
    findings.length > SHOWN_FINDINGS && note(`And ${findings.length - SHOWN_FINDINGS} more.`, "quiet"),
    isCalm && (rows.length ? note(`Nothing of it is held up in ${seen}.`, "good") : note(`Nothing about ${text} is kept in ${seen}.`, "")),
    unseen && note(`What ${unseen} may have of it cannot be read from here.`, "quiet"),
    first && note(`Begun by ${first.origin.actor} at ${time(first.time ?? first.created_at)}.`, "quiet"),
    places.map((place) => place.notes),
  ];
}

export function journey(text, services) {
  const finds = services.map(({ peer }) => read("find", { text, peer }));
  if (finds[0].error?.refused) return note(finds[0].error.message);
  const found = finds.map((reading) => reading.value).find((each) => each?.subject ?? each?.id);
  if (!found && finds.some((reading) => !reading.value && !reading.stale)) return note("Looking…", "quiet");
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
