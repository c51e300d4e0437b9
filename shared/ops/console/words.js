// The server gives each unfinished row one reason. These are the words for it, and the links to lists and journeys.

import { $, count, element, figure, time } from "./dom.js";
import { go, queryOf } from "./state.js";

const LABELS = {
  retrying: "waiting for a retry", gap: "after a gap", behind: "behind another event", left: "left to a newer release", limited: "at its limit",
};

export const label = (reason) => LABELS[reason] ?? reason;
export const named = ({ type, sequence }) => `${type}${sequence ? ` #${sequence}` : ""}`;
export const work = ({ box, type }, number) => count(number, `${type} ${box === "jobs" ? "job" : "event"}`);
export const total = (counted, field) => counted.reduce((sum, each) => sum + each[field], 0);

// For one row, or for a tally of them. `type` is its type's entry in the place's activity.
export const why = (place, type, { reason, until, waits_for: awaited }) => ({
  retrying: until && `The next attempt is at ${time(until)}.`,
  gap: `${awaited ? `#${awaited}` : "An earlier event"} has not arrived.`,
  paused: `The type was paused by ${type.paused_by ?? "an operator"}. Nothing of it starts until it is resumed.`,
  held: until && `Held until ${time(until)}, because its code asked to wait (RetryLater), usually at a receiver's request.`,
  left: "Two releases are running, and this does not fit one of them. It is left to the other.",
  limited: "The type is starting jobs as fast as its limits allow.",
  due: type.box === "outbox" ? place.status.broker.absent && "The service has no broker to send to." : !type.is_live && "No replica runs this type.",
})[reason];

export function link(view, content, className = "") {
  const onclick = (event) => {
    if (event.ctrlKey || event.metaKey || event.shiftKey) return;
    event.preventDefault();
    go(view);
    $("#view").focus({ preventScroll: true });
    $("#search").scrollIntoView();
  };
  return element("a", { href: `?${queryOf(view)}`, className, onclick }, content);
}

export const journeyLink = (subject, content = subject) => link({ subject }, content);
export const listLink = ({ service }, { box, type }, filters, ...rest) => link({ list: box, service, type, ...filters }, ...rest);

export const tallyLinks = (place, type) => type.unfinished.map(({ reason, count, is_cut: isCut, trouble }) =>
  listLink(place, type, { reason }, `${figure(count)}${isCut ? "+" : ""} ${label(reason)}`, `tally ${trouble ?? "quiet"}`));
