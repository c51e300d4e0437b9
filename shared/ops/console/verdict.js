// The one verdict: all is well, or what is not and since when. Each cause gets one line, and its consequences none.

import { briefly, count, element, note, small, time } from "./dom.js";
import { failuresOf } from "./places.js";
import { state } from "./state.js";
import { label, listLink, total, why, work } from "./words.js";

const SHOWN = 4;
const LONG_QUEUE = 10000;
// The gravest first. What waits on purpose is "quiet", and leaves the verdict good.
const LEVELS = { bad: "✖", warn: "▲", unknown: "?", good: "✔", quiet: "·" };

const line = (level, text, since, detail, list) => ({ level, text: since ? `${text}, since ${since}` : text, detail, list });
const names = (places) => places.map((place) => place.service).join(" and ");

// An outage leaves no record, so it counts from when the page saw it, until the page sees that it is over.
// `isWrong` is null while that is not known.
function seenSince(key, isWrong) {
  if (isWrong === false) state.noticed[key] = null;
  return isWrong && (state.noticed[key] ??= `${time(Date.now())}${key in state.noticed ? "" : " or earlier"}`);
}

function outage({ service, peer, error, stale, status }, queue) {
  const [level, text, detail] = {
    "silent": navigator.onLine ? ["bad", `${service} is not answering`, "It is down, or this browser cannot reach it."]
      : ["unknown", "This browser is offline", "Nothing is known of the services."],
    "peer-silent": ["bad", `${service} is not answering`, peer !== service && `At ${peer}.`],
    "peer-refused": ["unknown", `${service} refuses this token`],
    "database-unavailable": ["bad", `The database of ${service} is unavailable`, "It is down, slow or not migrated."],
  }[error?.slug] ?? ["unknown", `Cannot tell the state of ${service}`, error?.message ?? "It is slow to answer."];
  const since = seenSince(`outage ${service}`, stale || !status ? level === "bad" || null : false);
  return stale && line(level, text, since, [detail, queue?.queued && ` Its queue holds ${count(queue.queued, "event")}.`]);
}

function brokerLines(places) {
  const those = (key, test) => places.filter((place) => seenSince(`${key} ${place.service}`, test(place.status.broker)));
  const down = those("broker", (broker) => broker.unknown ? null : !broker.connected);
  const blocked = those("alarm", (broker) => broker.blocked);
  const unsure = places.filter(({ status: { broker } }) => broker.unknown || (broker.connected && broker.blocked === null));
  return [
    down.length && line("bad", `The broker is not answering ${names(down)}`, state.noticed[`broker ${down[0].service}`]),
    blocked.length && line("bad", "The broker is blocked by a memory or disk alarm", state.noticed[`alarm ${blocked[0].service}`]),
    unsure.length && line("unknown", "Cannot tell the state of the broker", null, `It is slow, or ${names(unsure)} is too busy to ask.`),
  ];
}

function queueLine(name, { queued, consumers }) {
  const since = seenSince(`queue ${name}`, queued === null ? null : consumers === 0 || queued > LONG_QUEUE);
  const [level, text] = consumers ? ["warn", "is behind"] : ["bad", "is not consuming"];
  return since && line(level, `${name} ${text}`, since, `Its queue holds ${count(queued, "event")}.`);
}

function typeLines(place, type) {
  const { service, status: { broker } } = place;
  const failing = total(type.unfinished, "failing");
  const groups = failing ? failuresOf(place, type).groups : [];
  const error = groups.length && [briefly(groups[0].errors[0]?.last_error ?? groups[0].cause), total(groups, "different") > 1 && ", and other errors"];
  const since = failing && time(Math.min(...type.unfinished.filter((each) => each.failing).map((each) => Date.parse(each.failing_since))));
  const hasOwnCause = type.box !== "outbox" || (broker.connected && !broker.blocked);
  const waits = (level, each, from) => line(level, `${work(type, each.count)}${each.is_cut ? " or more" : ""} ${label(each.reason)} in ${service}`,
    from, why(place, type, each) || "This is a backlog, in which nothing has failed.", [place, type, { reason: each.reason }]);
  return [
    failing && line(type.failed ? "bad" : "warn", `${work(type, failing)} ${type.failed === failing ? "failed" : "failing"} in ${service}`,
      since, error, [place, type, { failing: true }]),
    type.paused_at && line("quiet", `${type.type} is paused in ${service}`, time(type.paused_at), `By ${type.paused_by}.`),
    type.unfinished.map((each) => each.trouble === "late" ? hasOwnCause && waits("warn", each, time(each.since)) : each.reason === "held" && waits("quiet", each)),
  ];
}

function placeLines(place) {
  const { service, status: { broker: { dead }, relay } } = place;
  const since = seenSince(`dead ${service}`, dead === null ? null : dead > 0);
  return [
    place.types.map((type) => typeLines(place, type)),
    dead && line("bad", `${service} has ${count(dead, "dead letter")}`, since, null, [place, { box: "dead-letters" }, {}]),
    relay.advice && line("warn", `The relay of ${service} is misconfigured`, null, relay.advice),
  ];
}

function findings(places) {
  // The peers are reached through this service, so its silence says nothing of them.
  if (places.some((place) => place.error?.slug === "silent")) return [outage({ ...places[0], stale: true, error: { slug: "silent" } })];
  const known = places.filter((place) => place.status && !place.stale);
  const withBroker = known.filter((place) => !place.status.broker.absent);
  const queues = Object.assign({}, ...withBroker.map(({ service, status: { broker } }) => ({ ...broker.subscribers, ...broker.connected && { [service]: broker } })));
  const isExplained = (name) => places.some((place) => place.service === name && (place.stale || !place.status?.broker.connected));
  return [
    places.map((place) => outage(place, queues[place.service])), brokerLines(withBroker),
    Object.entries(queues).map(([name, queue]) => !isExplained(name) && queueLine(name, queue)), known.map(placeLines),
  ].flat(Infinity).filter(Boolean);
}

export function verdict(places) {
  const [{ unwatched }] = places;
  const lines = findings(places);
  const isCalm = lines.every((each) => each.level === "quiet");
  if (places.some((place) => !place.status && !place.stale)) lines.push(isCalm && line("unknown", "Reading…"));
  else if (unwatched.length) lines.push(line("unknown", `${isCalm ? `Nothing is wrong in ${names(places)}. ` : ""}Cannot tell the state of ${unwatched.join(" and ")}`,
    null, "Name it in CONSOLE_PEERS to see it here."));
  else lines.push(isCalm && line("good", `All is well in ${names(places)}`));
  const sorted = Object.keys(LEVELS).flatMap((level) => lines.filter((each) => each.level === level));
  return {
    title: `${LEVELS[sorted[0].level]} ${sorted[0].text}`,
    view: element("div", { className: sorted[0].level },
      sorted.slice(0, SHOWN).map(({ level, text, detail, list }) => note([`${LEVELS[level]} `, list ? listLink(...list, text) : text, detail && small([" ", detail])], level)),
      sorted.length > SHOWN && note(`And ${sorted.length - SHOWN} more.`, "quiet")),
  };
}
