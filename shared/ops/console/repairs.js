// Each repair: its button, its question and its result. A question must be true, and name what is lost.

import { act, offer } from "./acting.js";
import { briefly, count, figure, time } from "./dom.js";
import { skipGaps } from "./gaps.js";
import { ask } from "./state.js";
import { work } from "./verdict.js";

const MAY_ARRIVE = "its call to the outside may still arrive, but it saves nothing more";

export const named = ({ type, sequence }) => `${type}${sequence ? ` #${sequence}` : ""}`;
const described = (row) => `${named(row)} of ${row.subject ?? row.key ?? row.id} in ${row.service}`;

export function retrying(row, label) {
  const { box, id, peer } = row;
  return {
    name: `${label} ${described(row)}`, path: `${box}/${id}/retry`, peer,
    async report() {
      const [now] = (await ask(box, { id, peer, payload_limit: 1 })).items;
      const isUnfinished = !now.finished_at && !["published", "discarded"].includes(now.state);
      if (now.state === "failed" || (isUnfinished && now.attempts)) return { bad: true, text: `failed again. ${now.last_error}` };
      return isUnfinished ? { pending: true, text: `${now.state}…` } : `${now.state}.`;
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
  const retry = (label, question) => offer(row, label, { ...retrying(row, label), question: () => question }, "retry");
  const discard = offer(row, "Discard", {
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
    case "waiting": return row.isAfterGap ? [offer(row, "Skip gaps", skipGaps(row, what))] : [];
    default: return [];
  }
}

function retryingAll(place, label, { box, type, cause }, stage, what) {
  const { peer } = place;
  return {
    name: `${label} ${what} in ${place.service}`, path: `${box}/retry`, body: { type, cause, state: stage },
    async report({ count: total, location }) {
      if (!total) return "none was left to try.";
      const { succeeded, failed, waiting, dropped } = await ask(`${box}/retried`, { ...Object.fromEntries(new URLSearchParams(location.split("?")[1])), peer });
      const others = [failed && `${figure(failed)} failed again`, dropped && `${figure(dropped)} ignored or given up`, waiting && `${figure(waiting)} to go`];
      const text = [`${figure(succeeded)} of ${figure(total)} succeeded`, ...others.filter(Boolean)].join(", ");
      return { pending: waiting > 0, bad: failed + dropped > 0, text: `${text}${waiting ? "…" : "."}` };
    },
  };
}

export function groupButtons(place, group) {
  const { box, type, cause, failed, retrying: again } = group;
  const what = `${type} (${briefly(cause, 50)})`;
  const lost = box === "inbox" ? "None will ever be applied, even if it is sent again. Their subjects' later events go on without them."
    : `None will be started again.${again ? ` If one is running, ${MAY_ARRIVE}.` : ""}`;
  const discard = (stage) => ask(`${box}/discard`, { body: { type, cause, state: stage }, peer: place.peer });
  return [
    failed && offer(place, "Retry", retryingAll(place, "Retry", group, "failed", what)),
    again && offer(place, "Run now", retryingAll(place, "Run now", group, "retrying", what)),
    // Without a cause, the route would take every failure of the type.
    cause && offer(place, "Discard", {
      name: `Discard ${what} in ${place.service}`,
      question: () => `Give up on ${group.isCut ? "at least " : ""}${work(group, group.count)} in ${place.service}, and any more that fail with “${cause}” before you confirm? ${lost}`,
      send: async () => (await discard("retrying")).count + (await discard("failed")).count,
      report: (total) => `${figure(total)} discarded.${total < group.count ? " The others have changed meanwhile, or wait behind another." : ""}`,
    }),
  ];
}

export function pauseButton(place, { box, type }) {
  const { paused_at: isPaused, is_live: isLive } = place.types.find((each) => each.box === box && each.type === type) ?? {};
  const [label, path] = isPaused ? ["Resume", `${box}/resume`] : ["Pause", `${box}/pause`];
  const followers = box === "inbox" ? ", and their subjects' later events wait too" : "";
  return (isPaused || isLive) && offer(place, label, {
    name: `${label} ${type} in ${place.service}`, path, body: { type },
    question: () => !isPaused && `Pause ${type} in every replica of ${place.service}? Those that are running finish. The rest are kept until someone resumes it${followers}.`,
    report: () => isPaused ? "resumed." : "paused. Other replicas follow within 2 s.",
  });
}

export const ignoredButton = (place, { box, type }) => offer(place, "Apply ignored", {
  ...retryingAll(place, "Apply ignored", { box, type }, "ignored", type),
  question: () => `Apply each ${type} that ${place.service} ignored for want of a handler, and still keeps? Later events of their subjects may have been applied already.`,
});

export const tickButton = (place, { type, next_tick: tick }) => offer(place, "Run now", {
  ...retrying({ ...place, box: "jobs", id: tick.id, type }),
  name: `Run ${type} in ${place.service}`,
  question: () => `Run ${type} in ${place.service} now? It also runs at ${time(tick.at)}, as planned.`,
});

export function letterButtons(place, total, shown) {
  const { service, peer } = place;
  let looks = 0;
  return [
    offer(place, "Requeue", {
      name: `Requeue the dead letters of ${service}`, path: "dead-letters/requeue",
      question: () => `Send ${count(total, "dead letter")} back to the queue of ${service}? Those that still cannot be stored come back.`,
      async report({ count: sent }) {
        // A letter that the consumer has in hand is in neither count, so the first few looks are not final.
        const { broker } = await ask("status", { peer });
        const back = Math.min(sent, broker.dead ?? 0);
        const pending = back < sent && (++looks < 5 || broker.queued !== 0);
        return { pending, bad: back > 0, text: `${figure(sent)} sent to the queue, and ${figure(back)} came back${pending ? " so far…" : "."}` };
      },
    }),
    shown.length && offer(place, "Drop", {
      name: `Drop the dead letters of ${service}`, path: "dead-letters/discard", body: { message_ids: shown.map((each) => each.message_id) },
      question: () => `Drop the ${count(shown.length, "dead letter")} of ${service} listed here? No copy is kept. Any others stay.`,
      report: (answer) => `${figure(answer.count)} dropped.`,
    }),
  ];
}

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
