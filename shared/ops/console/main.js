// Polls the /ops routes and sends the operator's repairs.

import * as views from "./views.js";

const REFRESH_MS = 2000;
const CHART_SECONDS = 900;
const SHOWN_FOR_EACH_STATE = 20;
const STUCK_AFTER_SECONDS = 10;

const $ = (selector) => document.querySelector(selector);
let samples = [];
let subject = null;
let deadLetters = { count: 0, items: [] };
let latestRefresh = 0;

function useToken(token) {
  if (token) sessionStorage.token = token.trim().replace(/^bearer\s+/i, "");
  else delete sessionStorage.token;
  $("#sign-in").hidden = Boolean(token);
  $("#sign-out").hidden = !token;
  $("main").hidden = true;
  if (token) refresh();
  else $("#sign-in input").focus();
}

async function ask(path, body) {
  const response = await fetch(`ops/${path}`, {
    method: body ? "POST" : "GET",
    headers: { Authorization: `Bearer ${encodeURI(sessionStorage.token)}`, "Content-Type": "application/json" },
    body: body && JSON.stringify(body),
    signal: body ? null : AbortSignal.timeout(10000),
  }).catch(() => { throw new Error("The service is not answering."); });
  const answer = await response.json().catch(() => ({ detail: `The service is not answering (${response.status}).` }));
  if (response.ok) return answer;
  if (![401, 403].includes(response.status)) throw new Error(answer.detail);
  useToken(null);
  throw new Error(`The token was refused. ${answer.detail}`);
}

function confirmed(question) {
  const dialog = $("dialog");
  $("#question").textContent = question;
  dialog.returnValue = "no";
  dialog.showModal();
  return new Promise((resolve) => { dialog.onclose = () => resolve(dialog.returnValue === "yes"); });
}

async function repair(name, path, body, question) {
  if (question && !await confirmed(question)) return;
  $("#outcome").textContent = await ask(path, body).then(
    ({ count }) => `${name}: done${count === undefined ? "" : `, count ${count}`}.`,
    (error) => `${name}: ${error.message}`);
  await refresh();
}

function actions({ box, id, state, type, source, subject }) {
  const loss = box === "outbox" ? "never be sent, and each consumer will need to skip the gap" : "never be applied";
  const retry = ["Retry", () => repair("Retry", `${box}/${id}/retry`, {})];
  const discard = ["Discard", () => repair("Discard", `${box}/${id}/discard`, {}, `Give up on ${type}? It will ${loss}.`)];
  const skip = ["Skip gaps", () => repair("Skip gaps", "inbox/skip-gaps", { source, subject },
    `Stop waiting for the missing events of ${subject}? If they come after all, they will not be applied.`)];
  if (state === "waiting") return [skip];
  return ["failed", "retrying", "pending"].includes(state) ? [retry, discard] : [];
}

const draw = (item) => item.box ? views.message(item, actions(item)) : views.deadLetter(item);

async function list(box, query) {
  const page = await ask(`${box}?${new URLSearchParams(query)}`);
  return page.items.map((entry) => ({ ...entry, box }));
}

async function stuckMessages({ outbox, inbox, broker }) {
  const groups = [
    ["outbox", "failed", outbox.failed],
    ["inbox", "failed", inbox.failed],
    ["inbox", "retrying", inbox.retrying],
    ["inbox", "waiting", inbox.waiting],
    ["outbox", "pending", outbox.oldest_pending_seconds > STUCK_AFTER_SECONDS && outbox.pending],
  ].filter(([, , count]) => count);
  const lists = await Promise.all(groups.map(async ([box, state, count]) => [
    ...await list(box, { state, limit: SHOWN_FOR_EACH_STATE }),
    ...count > SHOWN_FOR_EACH_STATE ? [`And ${count - SHOWN_FOR_EACH_STATE} more ${state} in the ${box}.`] : [],
  ]));
  // Looking takes them out of the queue for a moment, so it is done only when their number changes.
  if (broker.dead !== null && broker.dead !== deadLetters.count) {
    const items = broker.dead ? (await ask(`dead-letters?limit=${SHOWN_FOR_EACH_STATE}`)).items : [];
    deadLetters = { count: broker.dead, items };
  }
  const all = [...lists.flat(), ...deadLetters.items];
  return all.length ? all : ["Nothing is stuck."];
}

async function timeline() {
  if (!subject) return [];
  const entries = (await Promise.all(["outbox", "inbox"].map((box) => list(box, { subject, limit: 500 })))).flat();
  entries.sort((a, b) => new Date(a.created_at) - new Date(b.created_at));
  return entries.length ? entries : [`This service keeps no events for ${subject}.`];
}

function chart({ outbox, inbox }) {
  const at = performance.now() / 1000;
  samples.push({ at, unpublished: outbox.oldest_unpublished_seconds, waiting: inbox.oldest_waiting_seconds });
  samples = samples.filter((sample) => at - sample.at <= CHART_SECONDS);
  const top = Math.max(10, ...samples.flatMap((sample) => [sample.unpublished, sample.waiting]));
  const span = Math.max(20, at - samples[0].at);
  for (const series of ["unpublished", "waiting"]) {
    $(`#chart .${series}`).setAttribute("d", views.chartLine(samples, series, top, span));
  }
  $("#scale").textContent = `0 to ${views.age(top)}, over ${views.age(span)}`;
}

async function refresh() {
  if (!sessionStorage.token) return;
  const turn = ++latestRefresh;
  try {
    const status = await ask("status");
    const [stuck, events] = await Promise.all([stuckMessages(status), timeline()]);
    if (turn !== latestRefresh || !sessionStorage.token) return;
    $("#service").textContent = status.service;
    $("#flow").replaceChildren(...views.flow(status));
    chart(status);
    views.show($("#stuck"), stuck, draw);
    views.show($("#timeline"), events, draw);
    $("#retry-all").hidden = status.inbox.failed < 2;
    $("#requeue").hidden = !deadLetters.count;
    $("#trouble").textContent = status.relay.advice ?? "";
    $("main").className = "";
    $("main").hidden = false;
  } catch (error) {
    if ($("#trouble").textContent !== error.message) $("#trouble").textContent = error.message;
    $("main").className = "stale";
  }
}

function onSubmit(selector, handle) {
  $(selector).onsubmit = (event) => {
    event.preventDefault();
    handle(event.target.querySelector("input").value, event.target);
  };
}

onSubmit("#sign-in", (token, form) => { form.reset(); useToken(token); });
onSubmit("#search", (text) => { subject = text.trim(); refresh(); });
onSubmit("#replay", (since) => repair("Replay", "outbox/replay", { since: new Date(since) },
  `Send everything published since ${new Date(since).toLocaleString()} again? Consumers skip what they have applied.`));
$("#retry-all").onclick = () => repair("Retry", "inbox/retry", {});
$("#requeue").onclick = () => repair("Requeue", "dead-letters/requeue", {});
$("#sign-out").onclick = () => useToken(null);

// A token in the fragment is never sent to a server, and is taken out of the address at once.
(window.onhashchange = () => {
  const linked = new URLSearchParams(location.hash.slice(1)).get("token");
  history.replaceState(null, "", location.pathname);
  useToken(linked ?? sessionStorage.token);
})();

for (;;) {
  await new Promise((resolve) => setTimeout(resolve, REFRESH_MS));
  await refresh();
}
