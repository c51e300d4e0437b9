// Signs of life: each service's types of event and job, its schedules, and the latest events.

import { age, buttons, element, figure, note, secondsBetween, small, time } from "./dom.js";
import { ignoredButton, pauseButton, tickButton } from "./repairs.js";
import { journeyLink, tallyLinks } from "./words.js";

const WAYS = { outbox: "sends", inbox: "receives", jobs: "runs" };

const cell = (content, className = "") => element("td", { className }, content);

function lastOf({ box, last_at: last, last_ignored_at: ignored }, { now, outbox_read_from: readFrom }) {
  const ago = (moment) => `${age(secondsBetween(moment, now))} ago`;
  if (last) return cell(ago(last));
  if (ignored) return cell(`ignored ${ago(ignored)}`, "quiet");
  return cell(box === "outbox" && readFrom ? `over ${ago(readFrom)}` : "none kept", "quiet");
}

function typeRow(place, each) {
  const { box, type, next_tick: tick, per_minute: rate } = each;
  return element("tr", { key: `${box} ${type}` },
    cell([element("small", { className: "way" }, `${WAYS[box]} `), type, each.paused_at && element("span", { className: "warn" }, " paused"),
      tick && element("div", {}, small(`${tick.cron} ${tick.timezone}`, `next ${time(tick.at)}`))]),
    cell(figure(Math.ceil(rate)), rate ? "" : "quiet"), each.unfinished.length ? cell(tallyLinks(place, each)) : cell("0", "quiet"), lastOf(each, place.activity),
    cell(buttons(tick && tickButton(place, each), each.is_live && each.last_ignored_at && ignoredButton(place, each), pauseButton(place, each))));
}

function facts({ service, status: { broker, relay } }) {
  if (broker.absent) return small("no broker");
  const connection = broker.connected ? { true: "blocked", false: "up" }[broker.blocked] : !broker.unknown && "down";
  const queues = Object.entries({ [service]: broker, ...broker.subscribers }).filter(([, queue]) => queue.consumers !== null);
  return small(`broker ${connection || "unknown"}`, ...queues.map(([name, { queued }]) => `${figure(queued)} queued for ${name}`),
    `relay ${[relay.mode, relay.stream].filter(Boolean).join(", ")}`);
}

export const activity = (places) => places.filter((place) => place.status).map((place) =>
  element("section", { key: place.peer, className: `panel ${place.stale ? "stale" : ""}` },
    element("header", {}, element("h2", {}, place.service), place.stale ? small(`as of ${time(place.activity.now)}`) : facts(place)),
    element("table", {},
      element("tr", {}, ["", "per minute", "unfinished", "last", ""].map((name) => element("th", {}, name))),
      Object.keys(WAYS).map((box) => place.types.filter((each) => each.box === box).map((each) => typeRow(place, each))))));

export function latest([own]) {
  if (!own.activity?.latest.length) return note(own.activity ? "None are kept." : "Not known.", "quiet");
  return element("table", { className: own.stale ? "stale" : "" }, own.activity.latest.map((event) =>
    element("tr", { key: `${event.box} ${event.id}` },
      cell(time(event.created_at), "quiet"), cell(event.type), cell(event.state, event.state), cell(journeyLink(event.subject ?? event.id)))));
}
