// Skipping gaps. Its question lists each missing event as its producer has it, as most can be sent again instead.

import { act } from "./acting.js";
import { $, button, count, element, note, strong } from "./dom.js";
import { readPlaces } from "./places.js";
import { described, retrying } from "./repairs.js";
import { ask } from "./state.js";
import { named } from "./words.js";

const LISTED = 50;

// The subject's events up to a sequence, by their sequences.
async function sentBy({ peer }, subject, through) {
  const events = new Map();
  let cursor;
  do {
    const page = await ask("outbox", { subject, peer, cursor, limit: 500, payload_limit: 1 });
    for (const event of page.items) events.set(event.sequence, event);
    cursor = page.next_cursor;
  } while (cursor && !events.has(through));
  return events;
}

function missing(event, producer) {
  const label = { published: "Send again", failed: "Retry" }[event.state];
  const sendInstead = () => {
    $("dialog").close("no");
    act(retrying({ ...event, box: "outbox", place: producer }, label));
  };
  return [strong(named(event)), ` is ${event.state} in ${producer.service}. `, label && button(label, sendInstead)];
}

export function skipGaps(row) {
  const { source, subject, place: { service, peer }, waits_for: through } = row;
  // With `through`, a click on a row that is out of date cannot give up a later gap.
  const choice = { source, subject, through };
  return {
    name: `Skip gaps before ${described(row)}`, path: "inbox/skip-gaps", body: choice,
    async question() {
      const { items: gaps } = await ask("inbox/skip-gaps", { ...choice, peer, limit: 500 });
      const producer = readPlaces().find((place) => `/${place.service}` === source);
      const events = producer && await sentBy(producer, subject, through).catch(() => null);
      const topics = producer?.status?.subscribers[service];
      const total = gaps.reduce((sum, { first, last }) => sum + last - first + 1, 0);
      const sequences = gaps.flatMap(({ first, last }) => Array.from({ length: Math.min(last - first + 1, LISTED) }, (_, step) => first + step));
      const line = (sequence) => {
        const event = events?.get(sequence);
        if (!event) return `#${sequence}: ${events ? `${producer.service} does not keep it` : `its state in ${source} cannot be read from here`}.`;
        return topics?.includes(event.type.split(".")[0]) === false ? `${named(event)} is not for ${service}.` : missing(event, producer);
      };
      return [
        note(`Stop waiting for ${count(total, "missing event")} of ${subject} in ${service}?`, ""),
        element("ul", {}, sequences.slice(0, LISTED).map((sequence) => element("li", {}, line(sequence)))),
        total > LISTED && note(`And ${total - LISTED} more, up to #${through}.`, ""),
        note("If they come after all, they will not be applied.", ""),
      ];
    },
    report: (answer) => `${count(answer.count, "message")} freed.`,
  };
}
