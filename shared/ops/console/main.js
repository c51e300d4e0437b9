// Draws the page from the state whenever that changes, and turns what the operator types into state.

import { outcomes, working } from "./acting.js";
import { activity, latest } from "./activity.js";
import { attention } from "./attention.js";
import { $, element, show, steadily } from "./dom.js";
import { journey } from "./journey.js";
import { readPlaces } from "./places.js";
import { replay } from "./repairs.js";
import { begin, changed, dropUnusedReadings, search, state } from "./state.js";
import { verdict } from "./verdict.js";

const TICK_MS = 500;
const TITLE = document.title;
let drawn = {};

// Nothing of another token or another search is spared, not even what is open.
function clearWhatIsPast() {
  if (drawn.state !== state) {
    const parts = "#service, #caller, #verdict, #attention, #activity, #latest, #outcomes, #question, select";
    for (const part of document.querySelectorAll(parts)) part.replaceChildren();
    for (const form of document.forms) form.reset();
    $("dialog").close("no");
    document.title = TITLE;
  }
  if (drawn.state !== state || drawn.search !== state.search) {
    $("#journey").replaceChildren();
    $("#search input").value = state.search;
    // This also takes a token out of the address.
    history.replaceState(null, "", location.pathname + (state.search && `?${new URLSearchParams({ subject: state.search })}`));
  }
}

function drawSignedIn() {
  const places = readPlaces();
  const [{ about, status, mayRepair }] = places;
  const { title, view } = verdict(places);
  document.title = title;
  show($("#service"), about?.service);
  show($("#caller"), about && `${about.caller}${mayRepair ? "" : " (read only)"}`);
  show($("#verdict"), view);
  show($("#journey"), state.search && journey(state.search, places));
  show($("#attention"), attention(places));
  show($("#activity"), activity(places));
  show($("#latest"), latest(places));
  show($("select"), ["", ...Object.keys(status?.subscribers ?? {})].map((value) => element("option", { value }, value || "every subscriber")));
  show($("#outcomes"), outcomes(), false);
  $("#replay").hidden = !mayRepair;
  $("#replay button").ariaDisabled = working("Replay");
}

function draw() {
  clearWhatIsPast();
  $("#sign-in").hidden = Boolean(state.token);
  $("#sign-out").hidden = $("main").hidden = !state.token;
  show($("#refusal"), state.refusal);
  if (state.token) drawSignedIn();
  else if (drawn.state !== state) $("#sign-in input").focus();
  dropUnusedReadings();
  drawn = { state, search: state.search };
}

function signIn(text, searched) {
  const token = text.replace(/["'`]/g, "").trim().replace(/^(authorization:\s*)?bearer(\s+|$)/i, "").replace(/\s/g, "");
  begin(token, searched, token ? "" : "The token is empty. Paste one that has the scope ops or ops:read.");
}

function onSubmit(selector, handle) {
  $(selector).onsubmit = (event) => {
    event.preventDefault();
    handle(Object.fromEntries(new FormData(event.target)));
  };
}

onSubmit("#sign-in", ({ token }) => signIn(token, state.search));
onSubmit("#search", ({ text }) => search(text.trim()));
onSubmit("#replay", ({ since, to }) => replay(since, to));
$("#search input").oninput = (event) => { if (!event.target.value) search(""); };
$("#sign-out").onclick = () => begin(null);

// The second half of a double click does nothing, whichever button has come to be under it.
addEventListener("click", (event) => {
  if (!event.target.matches("button") || (event.detail < 2 && event.target.ariaDisabled !== "true")) return;
  event.preventDefault();
  event.stopPropagation();
}, { capture: true });

addEventListener("statechange", () => steadily(draw));
setInterval(changed, TICK_MS);

// At the start, after Back, and when a link is followed. A token in the fragment is never sent to a server.
(window.onpopstate = () => {
  const linked = new URLSearchParams(location.hash.slice(1)).get("token");
  const searched = new URLSearchParams(location.search).get("subject")?.trim() ?? "";
  if (linked !== null) return signIn(linked, searched);
  if (!state) return begin(sessionStorage.token, searched);
  state.search = searched;
  changed();
})();
