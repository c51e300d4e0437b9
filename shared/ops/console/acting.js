// How an action runs: it asks if it must, posts once, and leaves an outcome that follows it to its result.

import { $, button, element, small, strong, time } from "./dom.js";
import { ask, changed, renew, state } from "./state.js";

const KEPT_OUTCOMES = 5;
const FIRST_LOOK_MS = 300;
const SLOWEST_LOOK_MS = 2000;

export const working = (name) => state.outcomes.some((outcome) => outcome.name === name && outcome.working);

// A question that needs a reading first shows its dialog at once, and cannot be confirmed until it is there.
function confirmed(question) {
  const [dialog, yes, content] = [$("dialog"), $("dialog [value=yes]"), element("div", {}, "Looking…")];
  $("#question").replaceChildren(content);
  Object.assign(dialog, { returnValue: "no" }).showModal();
  yes.disabled = true;
  Promise.resolve(question).then((text) => {
    content.replaceChildren(element("div", {}, text));
    if (content.isConnected) yes.disabled = false;
  }, (error) => content.replaceChildren(error.message));
  return new Promise((resolve) => dialog.addEventListener("close", () => resolve(dialog.returnValue === "yes"), { once: true }));
}

// `send` posts. `report` turns its answer into { text, bad, pending }, and is called again for as long as it is pending.
export async function act({ name, question, path, body = {}, peer, send = () => ask(path, { body, peer }), report }) {
  if (working(name) || (question && !await confirmed(question()))) return;
  const outcome = { name, working: true, text: "working…", at: Date.now() };
  const tell = (result) => {
    Object.assign(outcome, { bad: false, pending: false, working: false }, result.text ? result : { text: result });
    outcome.pending ? changed() : renew();
  };
  state.outcomes = [outcome, ...state.outcomes.filter((each, index) => each.name !== name && (each.working || index < KEPT_OUTCOMES - 1))];
  changed();
  const answer = await send().catch((error) => tell({ bad: true, text: `${error.message}${error.refused ? "" : " It may still have taken effect."}` }));
  if (answer) renew();
  for (let pause = FIRST_LOOK_MS; answer && state.outcomes.includes(outcome); pause = Math.min(1.5 * pause, SLOWEST_LOOK_MS)) {
    tell(await Promise.resolve(report(answer)).catch(() => ({ pending: true, text: "accepted. What came of it is not known yet." })));
    if (!outcome.pending) break;
    await new Promise((resolve) => setTimeout(resolve, pause));
  }
}

function dismiss(outcome) {
  state.outcomes = state.outcomes.filter((each) => each !== outcome);
  changed();
}

export const outcomes = () => state.outcomes.map((outcome) =>
  element("p", { key: outcome.name, className: `panel ${outcome.bad ? "bad" : outcome.working || outcome.pending ? "" : "good"}` },
    element("span", {}, small(time(outcome.at)), ` ${outcome.name}: `, strong(outcome.text)),
    !outcome.working && button("Dismiss", () => dismiss(outcome))));

// A button for an action on something in a place. A viewer gets none.
export const offer = ({ mayRepair, peer }, label, action, key = label) =>
  mayRepair && Object.assign(button(label, () => act({ peer, ...action }), working(action.name)), { key });
