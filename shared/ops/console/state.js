// All that the page knows is in `state`, and the page is drawn from that alone. Another token gets another state.

const REFRESH_MS = 2000;
const LATE_AFTER_MS = 6000;
const ANSWER_SECONDS = 10;
const PAYLOAD_BYTES = 10000;
// After one of these, any other call to that service would fail in the same way.
const OUTAGES = ["silent", "peer-silent", "database-unavailable"];

export let state;

export const changed = () => dispatchEvent(new Event("statechange"));

// Several services may share a host, each under its own prefix.
const KEY = `orderflow ${location.pathname}`;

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

// `needs` is "token" or "login" while the page is shut. With no token, the application's cookie may let it in.
export function begin({ search = "", needs, refusal }) {
  state?.calls.abort();
  state = {
    token: keptToken(), search, needs, refusal, readings: new Map(), lines: new Map(), wanted: {}, outcomes: [], noticed: {},
    calls: new AbortController(),
  };
  changed();
}

function shut(response, detail) {
  sessionStorage.removeItem(KEY);
  if (state.token) return begin({ search: state.search, needs: "token", refusal: detail ?? "The token was refused." });
  begin({ search: state.search, needs: /bearer/i.test(response.headers.get("www-authenticate")) ? "token" : "login" });
}

// Shows a journey, and gives it an address of its own, so that Back leads to the one before.
export function search(text) {
  if (text === state.search) return;
  history.pushState(null, "", location.pathname + (text && `?${new URLSearchParams({ subject: text })}`));
  state.search = text;
  changed();
}

// Calls an /ops route of this service or, through it, of a peer. An error has the `slug` of the problem's type.
export async function ask(path, { peer, body, seconds = ANSWER_SECONDS, ...query } = {}) {
  const { token, calls } = state;
  const parameters = new URLSearchParams(Object.entries({ ...query, peer }).filter(([, value]) => value));
  const response = await fetch(`ops/${peer ? "peer/" : ""}${path}?${parameters}`, {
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

// A browser has only six connections to this service. The readings of each service take turns on one of them,
// so that a peer which hangs does not make the others look silent.
function inTurn(peer, load) {
  const { lines, calls } = state;
  const before = lines.get(peer)?.catch((error) => { if (OUTAGES.includes(error.slug)) throw error; });
  const turn = Promise.resolve(before).then(() => calls.signal.throwIfAborted()).then(load)
    .finally(() => lines.get(peer) === turn && lines.delete(peer));
  lines.set(peer, turn);
  return turn;
}

// A view says what it needs, and gets the latest reading of exactly that: { value, at, error, stale }.
// Each reading renews itself, and one that takes long does so less often. One that no view asks for is dropped.
export function read(path, options = {}, every = REFRESH_MS, load = () => ask(path, options)) {
  const key = JSON.stringify([path, options]);
  const reading = state.readings.get(key) ?? { key, took: 0 };
  state.readings.set(key, reading);
  const pause = reading.error ? REFRESH_MS : Math.max(every, Math.min(3 * reading.took, LATE_AFTER_MS));
  if (!reading.loading && (reading.outdated || !(Date.now() - reading.asked < pause))) {
    Object.assign(reading, { loading: true, outdated: false, asked: Date.now() });
    inTurn(options.peer, () => load(reading))
      .then((value) => ({ value, at: Date.now(), error: null }), (error) => ({ error }))
      .then((result) => { Object.assign(reading, result, { loading: false, took: Date.now() - reading.asked }); changedSoon(); });
  }
  const late = reading.loading && Date.now() - reading.asked > LATE_AFTER_MS;
  return Object.assign(reading, { used: true, stale: Boolean(reading.error || late) });
}

// Answers come in bunches, and one drawing does for all.
let soon = null;
const changedSoon = () => soon ??= setTimeout(() => { soon = null; changed(); }, 50);

// A reading of the start of a list: `first` items, until the operator asks for more.
export function readList(path, options, first, every) {
  return read(path, options, every, async ({ key }) => {
    const wanted = state.wanted[key] ?? first;
    let list = { items: [] };
    do {
      const limit = Math.min(500, wanted - list.items.length);
      const page = await ask(path, { ...options, limit, cursor: list.next_cursor, payload_limit: PAYLOAD_BYTES });
      list = { ...page, items: [...list.items, ...page.items] };
    } while (list.next_cursor && list.items.length < wanted);
    return list;
  });
}

export function renew(readings = state.readings.values()) {
  for (const reading of readings) reading.outdated = true;
  changed();
}

export function dropUnusedReadings() {
  for (const [key, reading] of state.readings) {
    if (!reading.used) state.readings.delete(key);
    reading.used = false;
  }
}
