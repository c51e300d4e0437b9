// Every value goes in as a text node, never as markup. Drawing changes only what differs.

export const $ = (selector) => document.querySelector(selector);

export function element(tag, properties, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children.flat(Infinity).filter(Boolean));
  return node;
}

export const note = (text, className = "bad") => element("p", { className }, text);
export const strong = (text, className = "") => element("strong", { className }, text);
export const small = (...parts) => element("small", {}, parts.filter(Boolean).flatMap((part, index) => [index && " · ", part]));
export const buttons = (...each) => element("div", { className: "buttons" }, each);

// Not `disabled`, which would take the keyboard's focus away.
export const button = (label, onclick, off) => element("button", { key: label, onclick, ariaDisabled: String(!!off) }, label);

export const article = (properties, title, actions, ...rest) =>
  element("article", properties, element("header", {}, element("p", {}, title), buttons(actions)), rest);

const CLOCK = new Intl.DateTimeFormat(undefined, { timeStyle: "medium" });
const CALENDAR = new Intl.DateTimeFormat(undefined, { dateStyle: "medium", timeStyle: "medium" });

export function time(moment) {
  const date = new Date(moment);
  return (date.toDateString() === new Date().toDateString() ? CLOCK : CALENDAR).format(date);
}

export const briefly = (text, most = 120) => text?.length > most ? `${text.slice(0, most)}…` : text;
export const figure = (number) => Math.round(number).toLocaleString("en");
export const count = (number, noun) => `${figure(number)} ${noun}${number === 1 ? "" : "s"}`;
export const secondsBetween = (earlier, later) => (new Date(later) - new Date(earlier)) / 1000;

export function age(seconds) {
  if (seconds < 120) return `${Math.max(0, Math.round(seconds))} s`;
  if (seconds < 7200) return `${Math.round(seconds / 60)} min`;
  return seconds < 172800 ? `${Math.round(seconds / 3600)} h` : `${Math.round(seconds / 86400)} days`;
}

function byKey(nodes) {
  const seen = {};
  return new Map(nodes.map((node) => {
    const key = node.key ?? node.nodeName;
    return [`${key} ${seen[key] = (seen[key] ?? 0) + 1}`, node];
  }));
}

// Makes the children of `parent` like `wanted`, and keeps the elements, so also the focus and what is open.
// With `spare`, what is being read or pointed at stays after it has gone, marked and out of action.
export function show(parent, wanted, spare = true) {
  const old = byKey([...parent.childNodes]);
  const fresh = byKey([...element("div", {}, wanted).childNodes]);
  const hadFocus = parent.contains(document.activeElement);
  for (const [key, node] of old) {
    if (fresh.has(key)) continue;
    if (spare && node.matches?.("article:hover, button:hover, article:has([open] > pre)")) retire(node);
    else node.remove();
  }
  let previous = null;
  for (const [key, model] of fresh) {
    const node = update(old.get(key) ?? Object.assign(model.cloneNode(), { key: model.key }), model);
    const inOrder = node.parentNode === parent
      && (!previous || previous.nextSibling === node || previous.compareDocumentPosition(node) & Node.DOCUMENT_POSITION_FOLLOWING);
    if (!inOrder) parent.insertBefore(node, previous ? previous.nextSibling : parent.firstChild);
    previous = node;
  }
  if (hadFocus && !parent.contains(document.activeElement)) parent.closest("[tabindex]")?.focus({ preventScroll: true });
}

function update(node, model) {
  if (node instanceof Text) return node.data === model.data ? node : Object.assign(node, { data: model.data });
  for (const name of new Set([...node.getAttributeNames(), ...model.getAttributeNames()])) {
    if (name === "open" || node.getAttribute(name) === model.getAttribute(name)) continue;
    if (model.hasAttribute(name)) node.setAttribute(name, model.getAttribute(name));
    else node.removeAttribute(name);
  }
  show(node, [...model.childNodes]);
  return Object.assign(node, { onclick: model.onclick, ontoggle: model.ontoggle });
}

function retire(node) {
  node.classList.add("gone");
  for (const each of node.querySelectorAll(".state")) each.replaceChildren("no longer listed");
  for (const each of node.matches("button") ? [node] : node.querySelectorAll("button")) each.ariaDisabled = "true";
}

// A pointer that was left somewhere aims at nothing, once its owner has typed or followed a link.
let isAiming = false;
addEventListener("pointermove", () => { isAiming = true; });
addEventListener("keydown", () => { isAiming = false; });
addEventListener("click", (event) => { if (event.target.matches("a")) isAiming = false; }, { capture: true });

// Draws, then puts whatever is under the pointer back where it was: by scrolling, and with a margin where that ends.
export function steadily(draw) {
  const pointed = isAiming ? [...document.querySelectorAll("main :is(article, button):hover")].at(-1) : null;
  const top = pointed?.getBoundingClientRect().top;
  const { style } = $("main");
  style.padding = "";
  draw();
  if (!pointed?.checkVisibility()) return;
  const drift = () => pointed.getBoundingClientRect().top - top;
  if (drift()) scrollBy(0, drift());
  if (drift() < -1) style.paddingTop = `${-drift()}px`;
  if (drift() > 1) {
    style.paddingBottom = `${drift() + Math.max(0, innerHeight - document.body.offsetHeight)}px`;
    scrollBy(0, drift());
  }
}
