// The one verdict: all is well, or what is not and since when. Each cause gets one line, and its consequences none.

import { briefly, count, element, figure, note, secondsBetween, small, time } from "./dom.js";
import { LATE_SECONDS } from "./places.js";
import { state } from "./state.js";

const SHOWN = 4;
const LONG_QUEUE = 10000;
const LEVELS = { bad: "✖", warn: "▲", unknown: "?", good: "✔" };

// `key` stays the same for as long as the trouble does. Without a `since`, it counts from when the page saw it.
const trouble = (level, key, text, since, detail) => ({ level, key, text, since, detail });
const names = (places) => places.map((place) => place.service).join(" and ");
const earliest = (moments) => moments.filter(Boolean).sort((a, b) => new Date(a) - new Date(b))[0];
const inBox = (place, box) => place.types.filter((each) => each.box === box);

export const work = ({ box, type }, number) => count(number, `${type} ${box === "jobs" ? "job" : "event"}`);

function outage({ service, peer, error }) {
  const [level, text, detail] = {
    "silent": ["bad", `${service} is not answering`],
    "peer-silent": ["bad", `${service} is not answering`, peer !== service && `At ${peer}`],
    "peer-refused": ["unknown", `${service} refuses this token`],
    "database-unavailable": ["bad", `The database of ${service} is unavailable`, "It is down, busy or not migrated."],
  }[error?.slug] ?? ["unknown", `Cannot tell the state of ${service}`, error?.message ?? "It is slow to answer."];
  return trouble(level, `outage ${service}`, text, null, detail);
}

function brokerTroubles(places) {
  const those = (test) => places.filter((place) => test(place.status.broker));
  const [down, blocked] = [those((broker) => !broker.connected && !broker.unknown), those((broker) => broker.blocked)];
  const unsure = those((broker) => broker.unknown || (broker.connected && broker.blocked === null));
  const isBusy = unsure.every((place) => place.status.broker.too_busy);
  const unsent = (some) => earliest(some.flatMap((place) => inBox(place, "outbox")).map((each) => each.backlog_since));
  return [
    down.length && { ...trouble("bad", "broker", `The broker is not answering ${names(down)}`), notAfter: unsent(down) },
    blocked.length && { ...trouble("bad", "alarm", "The broker is blocked by a memory or disk alarm"), notAfter: unsent(blocked) },
    unsure.length && trouble("unknown", "broker unknown", "Cannot tell the state of the broker", null,
      isBusy ? `${names(unsure)} is too busy to ask.` : `It is slow to answer ${names(unsure)}.`),
  ];
}

function queueTroubles(places, away) {
  const explained = [...away, ...places.filter((place) => !place.status.broker.connected)];
  const queues = Object.assign({}, ...places.map(({ service, status: { broker } }) => ({ ...broker.subscribers, ...broker.connected && { [service]: broker } })));
  return Object.entries(queues).filter(([name]) => !explained.some((place) => place.service === name)).map(([name, { queued, consumers }]) => {
    const holds = `Its queue holds ${count(queued ?? 0, "event")}.`;
    if (consumers === 0) return trouble("bad", `queue ${name}`, `${name} is not consuming`, null, holds);
    return queued > LONG_QUEUE && trouble("warn", `queue ${name}`, `${name} is behind`, null, holds);
  });
}

// The types whose backlog is late for a reason that no other line gives.
function lateTypes(place) {
  const { activity, status: { broker, inbox } } = place;
  const isUnexplained = {
    outbox: broker.connected && !broker.blocked && !place.types.some((each) => each.failed),
    inbox: inbox.oldest_waiting_seconds > LATE_SECONDS && !place.groups.some((group) => group.box === "inbox"),
    jobs: true,
  };
  return place.types.filter((each) => isUnexplained[each.box] && !each.paused_at && each.backlog_since
    && secondsBetween(each.backlog_since, activity.now) > LATE_SECONDS
    && !place.groups.some((group) => group.box === each.box && group.type === each.type && group.retrying));
}

function workTroubles(place) {
  const { service, groups, types, status: { broker, relay } } = place;
  const at = (level, key, ...rest) => trouble(level, `${service} ${key}`, ...rest);
  const waits = { outbox: "to be published", inbox: "to be applied", jobs: "to start" };
  return [
    ...groups.map((group) => at(group.failed ? "bad" : "warn", `${group.type} ${group.cause}`,
      `${work(group, group.count)} ${group.retrying ? "failing" : "failed"} in ${service}`, group.since, briefly(group.example.last_error ?? group.cause))),
    ...types.filter((each) => each.failed).map((each) => at("bad", each.type, `${service} cannot send ${work(each, each.failed)}`, each.failed_since)),
    broker.dead && at("bad", "dead", `${service} has ${count(broker.dead, "dead letter")}`),
    ...types.filter((each) => each.paused_at).map((each) => at("warn", `paused ${each.type}`,
      `${each.type} is paused in ${service}`, each.paused_at, `By ${each.paused_by}, with ${figure(each.backlog)} waiting.`)),
    ...lateTypes(place).map((each) => at("warn", `late ${each.type}`, `${work(each, each.backlog)} waiting ${waits[each.box]} in ${service}`,
      each.backlog_since, each.box === "jobs" && !each.is_live && "No replica runs this type.")),
    relay.advice && at("warn", "relay", `The relay of ${service} is misconfigured`, null, relay.advice),
  ];
}

function troubles(places) {
  const [own] = places;
  // The peers are reached through this service, so its silence says nothing of them.
  if (places.some((place) => place.error?.slug === "silent")) return [outage({ ...own, error: { slug: "silent" } })];
  const away = places.filter((place) => place.stale);
  const known = places.filter((place) => place.complete && !place.stale);
  const rank = (each) => Object.keys(LEVELS).indexOf(each.level);
  return [...away.map(outage), ...brokerTroubles(known), ...queueTroubles(known, away), ...known.flatMap(workTroubles)]
    .filter(Boolean).sort((a, b) => rank(a) - rank(b));
}

// A trouble that was there when the page was opened may be older than the page can tell.
function withTimes(found, isFirstLook) {
  const noticed = (key) => state.noticed[key] ?? { at: Date.now(), isBound: isFirstLook };
  state.noticed = Object.fromEntries(found.map(({ key }) => [key, noticed(key)]));
  return found.map((each) => {
    const { at, isBound } = state.noticed[each.key];
    const since = each.since ? time(each.since) : `${time(earliest([at, each.notAfter]))}${isBound ? " or earlier" : ""}`;
    return { ...each, text: `${each.text}, since ${since}` };
  });
}

export function verdict(places) {
  const [{ unwatched }] = places;
  const isReading = places.some((place) => !place.complete && !place.stale);
  const lines = withTimes(troubles(places), !state.hasLooked);
  state.hasLooked ||= !isReading;
  if (unwatched.length && !isReading) {
    const calm = lines.length ? "" : `Nothing is wrong in ${names(places)}. `;
    lines.push({ level: "unknown", text: `${calm}Cannot tell the state of ${unwatched.join(" and ")}`, detail: "Name it in CONSOLE_PEERS to see it here." });
  }
  if (!lines.length) lines.push(isReading ? { level: "unknown", text: "Reading…" } : { level: "good", text: `All is well in ${names(places)}` });
  const [first] = lines;
  return {
    title: `${LEVELS[first.level]} ${first.text}`,
    view: element("div", { className: first.level },
      lines.slice(0, SHOWN).map(({ level, text, detail }) => note([`${LEVELS[level]} ${text}`, detail && small(` ${detail}`)], level)),
      lines.length > SHOWN && note(`And ${lines.length - SHOWN} more.`, "quiet")),
  };
}
