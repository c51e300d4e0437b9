// Signs of life: each service's types of event and job, its schedules, and the latest events.

import { age, buttons, count, element, figure, note, secondsBetween, small, time } from "./dom.js";
import { ignoredButton, pauseButton, tickButton } from "./repairs.js";
import { journeyLink } from "./rows.js";

const WAYS = { outbox: "sends", inbox: "receives", jobs: "runs" };

const cell = (content, className = "") => element("td", { className }, content);
const number = (value, className, more) => cell(`${figure(value)}${more ? "+" : ""}`, value ? className : "quiet");
const way = (box) => element("small", { className: "way" }, `${WAYS[box]} `);

function lastOf({ box, last_at: last, last_ignored_at: ignored }, { now, outbox_read_from: readFrom }) {
  const ago = (moment) => `${age(secondsBetween(moment, now))} ago`;
  if (last) return cell(ago(last));
  if (ignored) return cell(`ignored ${ago(ignored)}`, "quiet");
  return cell(box === "outbox" && readFrom ? `over ${ago(readFrom)}` : "none kept", "quiet");
}

function typeRow(place, each) {
  const { box, type, next_tick: tick } = each;
  const failing = place.groups.filter((group) => group.box === box && group.type === type).reduce((sum, group) => sum + group.count, each.failed);
  return element("tr", { key: `${box} ${type}` },
    cell([way(box), type, each.paused_at && element("span", { className: "warn" }, " paused"),
      tick && element("div", {}, small(`${tick.cron} ${tick.timezone}`, `next ${time(tick.at)}`))]),
    number(Math.ceil(each.per_minute), ""), number(each.backlog, "", each.backlog_is_cut), number(failing, "bad"), lastOf(each, place.activity),
    cell(buttons(tick && tickButton(place, each), each.is_live && each.last_ignored_at && ignoredButton(place, each), pauseButton(place, each))));
}

function facts({ broker, relay, outbox, jobs }) {
  const connection = broker.connected ? { true: "blocked", false: "up" }[broker.blocked] : !broker.unknown && "down";
  return small(`broker ${connection || "unknown"}`, `${broker.queued === null ? "unknown" : figure(broker.queued)} queued here`,
    `relay ${[relay.mode, relay.stream].filter(Boolean).join(", ")}`, jobs.scheduled && `${count(jobs.scheduled, "job")} scheduled`,
    outbox.replaying && `${figure(outbox.replaying)} being replayed`);
}

export const activity = (places) => places.filter((place) => place.complete).map((place) =>
  element("section", { key: place.peer, className: `panel ${place.stale ? "stale" : ""}` },
    element("header", {}, element("h2", {}, place.service), place.stale ? small(`as of ${time(place.activity.now)}`) : facts(place.status)),
    element("table", {},
      element("tr", {}, ["", "per minute", "backlog", "failing", "last", ""].map((name) => element("th", {}, name))),
      Object.keys(WAYS).map((box) => place.types.filter((each) => each.box === box).map((each) => typeRow(place, each))))));

export function latest([own]) {
  if (!own.activity?.latest.length) return note(own.activity ? "None are kept." : "Not known.", "quiet");
  return element("table", { className: own.stale ? "stale" : "" }, own.activity.latest.map((event) =>
    element("tr", { key: `${event.box} ${event.id}` },
      cell(time(event.created_at), "quiet"), cell(event.type), cell(event.state, event.state), cell(journeyLink(event.subject ?? event.id)))));
}
