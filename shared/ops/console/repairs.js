// Each repair: its button, its question and its result. A question must be true, and name what is lost.

import { act, offer } from "./acting.js";
import { briefly, count, element, figure, note, time } from "./dom.js";
import { ask } from "./state.js";
import { label, named, work } from "./words.js";

const MAY_ARRIVE = "its call to the outside may still arrive, but it saves nothing more";
// Each event moves its aggregate on, so very many would outlast the time that a request has.
const EVENTS_PER_DISCARD = 5000;

export const described = (row) => `${named(row)} of ${row.subject ?? row.key ?? row.id} in ${row.place.service}`;

export function retrying(row, verb) {
  const { box, id, place: { peer } } = row;
  return {
    name: `${verb} ${described(row)}`, path: `${box}/${id}/retry`, peer,
    async report() {
      const [now] = (await ask(box, { id, peer, payload_limit: 1 })).items;
      if (now.reason === "failed" || (now.reason && now.attempts)) return { bad: true, text: `failed again. ${now.last_error}` };
      return now.reason ? { pending: true, text: `${label(now.reason)}…` } : `${now.state}.`;
    },
  };
}

function loss(row) {
  if (row.box === "outbox") return "No subscriber will ever get it. Each will hold the subject's later events until you skip the gap there.";
  if (row.box === "inbox") return "It will never be applied there, even if it is sent again. The subject's later events go on without it.";
  if (row.state === "running") return `It is running now and cannot be stopped: ${MAY_ARRIVE}. It will not be started again.`;
  return `It will not be started again.${row.state === "failed" ? "" : ` If it starts before you confirm, ${MAY_ARRIVE}.`}`;
}

export function rowButtons(row) {
  const what = described(row);
  // It is one button whatever its label, so that it keeps the focus while the row's state changes.
  const retry = (verb, question) => offer(row.place, verb, { ...retrying(row, verb), question: question && (() => question) }, "retry");
  const discard = offer(row.place, "Discard", {
    name: `Discard ${what}`, path: `${row.box}/${row.id}/discard`,
    question: () => row.replayed_at ? `End the replay of ${what}? A later replay can still send it.` : `Give up on ${what}? ${loss(row)}`,
    report: () => row.replayed_at ? "the replay has ended." : "discarded.",
  });
  if (row.behind) return [];
  switch (row.state) {
    case "failed": case "pending": return [retry("Retry"), discard];
    case "retrying": return [retry("Run now"), discard];
    case "scheduled": return [retry("Run now", `Run ${what} now, instead of at ${time(row.run_at)}?`), discard];
    case "running": return [discard];
    case "published": return [retry("Send again", `Send ${what} again? A subscriber that already has it skips it.`)];
    default: return [];
  }
}

// `choice` has the time of the newest row that the page has counted, so a repair takes none that were stored since.
function retryingAll(place, { box, type }, verb, what, choice) {
  return {
    name: `${verb} ${what} in ${place.service}`, path: `${box}/retry`, body: { type, ...choice },
    async report({ count: total, location }) {
      if (!total) return "none was left to try.";
      const query = Object.fromEntries(new URLSearchParams(location.split("?")[1]));
      const { succeeded, failed, waiting, paused, dropped } = await ask(`${box}/retried`, { ...query, peer: place.peer });
      const others = { "failed again": failed, "ignored or given up": dropped, "wait because the type is paused": paused, "to go": waiting - paused };
      const parts = Object.entries(others).filter(([, number]) => number).map(([words, number]) => `${figure(number)} ${words}`);
      const text = [`${figure(succeeded)} of ${figure(total)} succeeded`, ...parts].join(", ");
      return { pending: waiting > 0, bad: failed + dropped > 0, text: `${text}${waiting > paused ? "…" : "."}` };
    },
  };
}

// For the rows of one error, or of one cause. If they are all that is failing, the type's own buttons retry them.
export function errorButtons(place, type, { text, cause, digest, errors, different, count: total, failed, retrying: again, newest_at: newest }, isAlone) {
  const [what, choice] = [`${type.type} (${briefly(text, 50)})`, { cause, digest, up_to: newest }];
  const lost = type.box === "inbox" ? "None will ever be applied, even if it is sent again. Their subjects' later events go on without them."
    : `None will be started again.${again ? ` If one is running, ${MAY_ARRIVE}.` : ""}`;
  const limit = type.box === "inbox" ? EVENTS_PER_DISCARD : undefined;
  const discard = (state) => ask(`${type.box}/discard`, { body: { type: type.type, ...choice, state, limit }, peer: place.peer })
    .then(async (answer) => answer.count + (answer.count === limit ? await discard(state) : 0));
  const retry = (verb, state) => !isAlone && offer(place, verb, retryingAll(place, type, verb, what, { ...choice, state }));
  // With no text, the routes would take every failure of the type. The outbox is repaired row by row.
  return text && type.box !== "outbox" && [failed && retry("Retry", "failed"), again && retry("Run now", "retrying"), offer(place, "Discard", {
    name: `Discard ${what} in ${place.service}`,
    question: () => [
      note(`Give up on ${work(type, total)} in ${place.service}? ${lost}`, ""),
      element("ul", {}, errors.map((each) => element("li", {}, `${figure(each.count)} × ${each.last_error}`)),
        different > errors.length && element("li", {}, `And ${count(different - errors.length, "other error")} of the form “${cause}”.`)),
    ],
    send: async () => ({ count: await discard("retrying") + await discard("failed") }),
    report: (answer) => `${figure(answer.count)} discarded.${answer.count < total ? " The others have changed meanwhile, or wait behind another." : ""}`,
  })];
}

export function typeButtons(place, type) {
  const { box, unfinished } = type;
  const newest = unfinished.map((each) => each.newest_at).sort().at(-1);
  const held = unfinished.find((each) => each.reason === "held");
  const all = (verb, choice) => offer(place, verb, retryingAll(place, type, verb, type.type, { ...choice, up_to: newest }));
  const post = (path, choice) => ask(`${box}/${path}`, { body: { type: type.type, ...choice }, peer: place.peer });
  return box !== "outbox" && [
    type.failed && all("Retry all", { state: "failed" }),
    !held && unfinished.some((each) => each.failing && each.reason !== "failed") && all("Run all now", { state: "retrying", held: false }),
    held && offer(place, "End the hold", {
      name: `End the hold on ${type.type} in ${place.service}`,
      question: () => `Let ${work(type, held.count)} start now, instead of at ${time(held.until)}? Whoever asked for the wait may ask again.`,
      send: () => post("resume").then(() => post("retry", { state: "retrying", held: true })),
      report: () => "ended.",
    }),
    pauseButton(place, type),
  ];
}

export function pauseButton(place, { box, type, paused_at: isPaused, is_live: isLive }) {
  const verb = isPaused ? "Resume" : "Pause";
  const followers = box === "inbox" ? ", and their subjects' later events wait too" : "";
  return (isPaused || isLive) && offer(place, verb, {
    name: `${verb} ${type} in ${place.service}`, path: `${box}/${verb.toLowerCase()}`, body: { type },
    question: isPaused ? null : () => `Pause ${type} in every replica of ${place.service}? Those that are running finish. The rest are kept until someone resumes it${followers}.`,
    report: () => isPaused ? "resumed." : "paused. Other replicas follow within 2 s.",
  });
}

export const ignoredButton = (place, { box, type }) => offer(place, "Apply ignored", {
  ...retryingAll(place, { box, type }, "Apply ignored", type, { state: "ignored" }),
  question: () => `Apply each ${type} that ${place.service} ignored for want of a handler, and still keeps? Later events of their subjects may have been applied already.`,
});

export const tickButton = (place, { type, next_tick: tick }) => offer(place, "Run now", {
  ...retrying({ place, box: "jobs", id: tick.id, type }),
  name: `Run ${type} in ${place.service}`,
  question: () => `Run ${type} in ${place.service} now? It also runs at ${time(tick.at)}, as planned.`,
});

export const requeueButton = (place, total) => offer(place, "Requeue", {
  name: `Requeue the dead letters of ${place.service}`, path: "dead-letters/requeue",
  question: () => `Send ${count(total, "dead letter")} back to the queue of ${place.service}?`,
  report: (answer) => `${figure(answer.count)} sent. Those that still cannot be stored come back.`,
});

export const dropButton = (place, shown) => offer(place, "Drop", {
  name: `Drop the dead letters of ${place.service}`, path: "dead-letters/discard", body: { message_ids: shown.map((each) => each.message_id) },
  question: () => `Drop the ${count(shown.length, "dead letter")} of ${place.service} listed here? No copy is kept. Any others stay.`,
  report: (answer) => `${figure(answer.count)} dropped.`,
});

export function replay(moment, to) {
  const since = new Date(moment).toISOString();
  const whom = to || "every subscriber";
  return act({
    name: "Replay", path: "outbox/replay", body: { since, to: to || null },
    async question() {
      const events = await ask("outbox/replay", { since, to, seconds: 3 })
        .then((answer) => count(answer.count, "event"), () => "an unknown number of events");
      return `Send ${events} published since ${time(since)} again, to ${whom}? Consumers skip what they have applied.`;
    },
    report: (answer) => `${count(answer.count, "event")} queued to be sent again to ${whom}.`,
  });
}
