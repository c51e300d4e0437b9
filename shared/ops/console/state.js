// All that the page knows is in `state`, and the page is drawn from that alone. Another token gets another state.

const REFRESH_MS = 2000;
const LATE_AFTER_MS = 6000;
const ANSWER_SECONDS = 10;
// Several services may share a host, each under its own prefix.
const KEY = `orderflow ${location.pathname}`;

export let state;

export const changed = () => dispatchEvent(new Event("statechange"));
export const queryOf = (fields) => String(new URLSearchParams(Object.entries(fields).filter(([, value]) => value)));

// A tab keeps its token beside a mark that all tabs share. Signing out changes the mark, which ends every kept token:
// also that of a tab which is asleep, or shows another site just now.
const mark = () => localStorage.getItem(KEY) ?? "";
export const keepToken = (token) => sessionStorage.setItem(KEY, JSON.stringify([token, mark()]));

export function keptToken() {
  const [token, keptWith] = JSON.parse(sessionStorage.getItem(KEY)) ?? [];
  if (keptWith === mark()) return token;
  sessionStorage.removeItem(KEY);
}

export function signOut() {
  localStorage.setItem(KEY, Math.random());
  begin({ needs: "token" });
}

// `view` is the address's query: a search or a list. `needs` is "token" or "login" while the page is shut.
// With no token, the application's cookie may let it in.
export function begin({ view = {}, needs, refusal }) {
  state?.calls.abort();
  const memory = { readings: new Map(), abouts: {}, open: {}, outcomes: [], noticed: {} };
  state = { token: keptToken(), view, needs, refusal, ...memory, calls: new AbortController() };
  changed();
}

function shut(response, detail) {
  sessionStorage.removeItem(KEY);
  const takesToken = state.token || /bearer/i.test(response.headers.get("www-authenticate"));
  begin({ view: state.view, needs: takesToken ? "token" : "login", refusal: state.token && (detail ?? "The token was refused.") });
}

// Each view has an address of its own, so that it can be shared, and Back leads to the one before.
export function go(view) {
  if (queryOf(view) === queryOf(state.view)) return;
  history.pushState(null, "");
  state.view = view;
  changed();
}

// Calls an /ops route of this service or, through it, of a peer. An error has the `slug` of the problem's type.
export async function ask(path, { peer, body, seconds = ANSWER_SECONDS, ...query } = {}) {
  const { token, calls } = state;
  const response = await fetch(`ops/${peer ? "peer/" : ""}${path}?${queryOf({ ...query, peer })}`, {
    method: body ? "POST" : "GET",
    headers: { "Content-Type": "application/json", ...token && { Authorization: `Bearer ${encodeURI(token)}` } },
    body: body && JSON.stringify(body),
    cache: "no-store",
    redirect: "manual",
    signal: AbortSignal.any([calls.signal, AbortSignal.timeout(seconds * 1000)]),
  }).catch((error) => error);
  const answer = await response.json?.().catch(() => null);
  calls.signal.throwIfAborted();
  if (answer && response.ok) return body ? { ...answer, location: response.headers.get("location") } : answer;
  const detail = typeof answer?.detail === "string" ? answer.detail : null;
  // An application's login may also redirect to its form, or miss a cookie that it requires.
  if ([401, 403].includes(response.status) || response.type === "opaqueredirect" || (path === "about" && response.status === 422)) shut(response, detail);
  const cause = response.name === "TimeoutError" ? ` (timed out after ${seconds} s)` : response.status ? ` (${response.status})` : "";
  const error = new Error(detail ?? `The service is not answering${cause}.`);
  throw Object.assign(error, { slug: answer?.type?.split("/").at(-1) ?? "silent", refused: response.status >= 400 && response.status < 500 });
}

// A view names what it needs, and gets the latest reading of exactly that: { value, error, stale }.
// Each reading renews itself while `isWanted`, and a slow one does so less often. One that no view asks for is dropped.
export function read(name, load, isWanted = () => true) {
  const key = JSON.stringify(name);
  const reading = state.readings.get(key) ?? { asked: 0, took: 0 };
  state.readings.set(key, reading);
  const isDue = Date.now() - reading.asked > Math.max(REFRESH_MS, Math.min(3 * reading.took, LATE_AFTER_MS));
  if (!reading.loading && (reading.outdated || (isDue && isWanted(reading.value)))) {
    Object.assign(reading, { loading: true, outdated: false, asked: Date.now() });
    load().then((value) => ({ value, error: null }), (error) => ({ error }))
      .then((result) => Object.assign(reading, result, { loading: false, took: Date.now() - reading.asked })).then(changed);
  }
  const isLate = reading.loading && Date.now() - reading.asked > LATE_AFTER_MS;
  return Object.assign(reading, { used: true, stale: Boolean(reading.error || isLate) });
}

export function renew() {
  for (const reading of state.readings.values()) reading.outdated = true;
  changed();
}

export function dropUnusedReadings() {
  for (const [key, reading] of state.readings) {
    if (!reading.used) state.readings.delete(key);
    reading.used = false;
  }
}
