// Draws the page from the state whenever that changes, and turns what the operator types into state.

import { outcomes, working } from "./acting.js";
import { activity, latest } from "./activity.js";
import { attention } from "./attention.js";
import { $, element, show, steadily } from "./dom.js";
import { journey } from "./journey.js";
import { list } from "./list.js";
import { readPlaces } from "./places.js";
import { replay } from "./repairs.js";
import { begin, changed, dropUnusedReadings, go, keepToken, keptToken, queryOf, signOut, state } from "./state.js";
import { verdict } from "./verdict.js";

const TICK_MS = 500;
const TITLE = document.title;
let drawn = {};

// Nothing of another token or another view is spared, not even what is open.
function clearWhatIsPast() {
  if (drawn.state !== state) {
    const parts = "#service, #caller, #verdict, #attention, #activity, #latest, #outcomes, #question, select";
    for (const part of document.querySelectorAll(parts)) part.replaceChildren();
    for (const form of document.forms) form.reset();
    $("dialog").close("no");
    document.title = TITLE;
  }
  if (drawn.state !== state || drawn.view !== state.view) {
    $("#view").replaceChildren();
    $("#search input").value = state.view.subject ?? "";
    // This also takes a token out of the address.
    history.replaceState(null, "", `${location.pathname}?${queryOf(state.view)}`.replace(/\?$/, ""));
  }
}

function drawSignedIn() {
  const places = readPlaces();
  const [{ about, status, mayRepair, error }] = places;
  const { title, view } = verdict(places);
  document.title = title;
  $("main").hidden = !(state.token || about || error);
  $("#docs").hidden = !about?.has_docs;
  show($("#service"), about?.service);
  show($("#caller"), about && `${about.caller}${mayRepair ? "" : " (read only)"}`);
  show($("#verdict"), view);
  show($("#view"), state.view.list ? list(state.view, places) : state.view.subject && journey(state.view.subject, places));
  show($("#attention"), attention(places));
  show($("#activity"), activity(places));
  show($("#latest"), latest(places));
  show($("select"), ["", ...Object.keys(status?.subscribers ?? {})].map((value) => element("option", { value }, value || "every subscriber")));
  show($("#outcomes"), outcomes(), false);
  $("#replay").hidden = !mayRepair || !status || status.broker.absent;
  $("#replay button").ariaDisabled = working("Replay");
}

function draw() {
  // Another tab has signed out.
  if (state.token && state.token !== keptToken()) return begin({ needs: "token" });
  clearWhatIsPast();
  $("#sign-in").hidden = state.needs !== "token";
  $("#login").hidden = state.needs !== "login";
  $("#sign-out").hidden = !state.token;
  show($("#refusal"), state.refusal);
  if (state.needs) $("main").hidden = true;
  else drawSignedIn();
  if (state.needs && drawn.state !== state) $("#sign-in input").focus();
  dropUnusedReadings();
  drawn = { state, view: state.view };
}

// It takes the token alone, in quotes, as a header, or in the whole link that `orderflow up` prints.
function signIn(text, view) {
  const token = text.split("#token=").at(-1).replace(/["'`]/g, "").trim().replace(/^(authorization:\s*)?bearer(\s+|$)/i, "").replace(/\s/g, "");
  if (token) keepToken(token);
  begin(token ? { view } : { view, needs: "token", refusal: "The token is empty. Paste one that has the scope ops or ops:read." });
}

function onSubmit(selector, handle) {
  $(selector).onsubmit = (event) => {
    event.preventDefault();
    handle(Object.fromEntries(new FormData(event.target)));
  };
}

onSubmit("#sign-in", ({ token }) => signIn(token, state.view));
onSubmit("#search", ({ text }) => go({ subject: text.trim() }));
onSubmit("#replay", ({ since, to }) => replay(since, to));
$("#search input").oninput = (event) => { if (!event.target.value) go({}); };
$("#sign-out").onclick = signOut;

// The second half of a double click does nothing, whichever button has come to be under it.
addEventListener("click", (event) => {
  if (!event.target.matches("button") || (event.detail < 2 && event.target.ariaDisabled !== "true")) return;
  event.preventDefault();
  event.stopPropagation();
}, { capture: true });

addEventListener("statechange", () => steadily(draw));
addEventListener("storage", changed);
setInterval(changed, TICK_MS);

// A token in the fragment is never sent to a server.
function followAddress(isNewVisit) {
  const view = Object.fromEntries(new URLSearchParams(location.search));
  if (location.hash.startsWith("#token=")) return signIn(location.hash, view);
  if (isNewVisit) return begin({ view });
  state.view = view;
  changed();
}

// Back and Forward can bring a page back as it was left, with all that it knew. It must ask to be let in again.
addEventListener("pageshow", (event) => event.persisted && followAddress(true));
addEventListener("popstate", () => followAddress(false));
followAddress(true);
