// Turns answers into elements. Every value goes in as a text node, never as markup.

export function element(tag, properties, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children.filter(Boolean));
  return node;
}

export function age(seconds) {
  if (seconds < 120) return `${Math.round(seconds)} s`;
  return seconds < 7200 ? `${Math.round(seconds / 60)} min` : `${Math.round(seconds / 3600)} h`;
}

function card(title, ...rows) {
  const entries = rows.flatMap(([name, value, bad]) => [
    element("dt", {}, name),
    element("dd", { className: bad ? "bad" : "" }, String(value ?? "unknown")),
  ]);
  return element("div", { className: "panel" }, element("h2", {}, title), element("dl", {}, ...entries));
}

export function flow({ outbox, broker, inbox, relay }) {
  return [
    card("Outbox →", ["pending", outbox.pending], ["failed", outbox.failed, outbox.failed],
      ["oldest unpublished", age(outbox.oldest_unpublished_seconds), outbox.oldest_unpublished_seconds > 60],
      ["relay", [relay.mode, relay.stream].filter(Boolean).join(", "), relay.advice]),
    card("Broker →", ["connection", broker.connected ? "up" : "down", !broker.connected],
      ["queued for this service", broker.queued], ["dead letters", broker.dead, broker.dead]),
    card("Inbox", ["waiting", inbox.waiting], ["retrying", inbox.retrying], ["failed", inbox.failed, inbox.failed],
      ["oldest waiting", age(inbox.oldest_waiting_seconds), inbox.oldest_waiting_seconds > 300]),
  ];
}

// A pause between samples breaks the line, so that an outage is not drawn as calm.
export function chartLine(samples, series, top, span) {
  const start = samples[0].at;
  return samples.map((sample, index) => {
    const joined = index && sample.at - samples[index - 1].at < 5;
    return `${joined ? "L" : "M"}${(sample.at - start) * 300 / span} ${100 - 100 * sample[series] / top}`;
  }).join("");
}

export function message(entry, actions) {
  const time = (label, moment) => moment && `${label} ${new Date(moment).toLocaleString()}`;
  const facts = [
    entry.subject && `subject ${entry.subject}`,
    entry.sequence && `sequence ${entry.sequence}`,
    entry.attempts && `attempts ${entry.attempts}`,
    time(entry.box === "outbox" ? "written" : "received", entry.created_at),
    time("published", entry.published_at),
    time("finished", entry.finished_at),
    entry.discarded_by && `discarded by ${entry.discarded_by}`,
  ];
  return element("article", {},
    element("p", {}, element("strong", { className: entry.state }, entry.state), ` in the ${entry.box}: `,
      element("strong", {}, entry.type)),
    element("small", {}, facts.filter(Boolean).join(" · ")),
    entry.last_error && element("p", { className: "bad" }, entry.last_error),
    element("details", {}, element("summary", {}, "Payload"), element("pre", { tabIndex: 0 }, JSON.stringify(entry.payload, null, 2))),
    ...actions.map(([label, onclick]) => element("button", { onclick }, label)));
}

export function deadLetter(letter) {
  return element("article", {},
    element("p", {}, element("strong", { className: "failed" }, "dead letter"), ` of ${letter.body_bytes} bytes`),
    element("p", { className: "bad" }, letter.error),
    element("details", {}, element("summary", {}, "Body"), element("pre", { tabIndex: 0 }, letter.body)));
}

// Keeps the elements of items that have not changed, and with them the focus and any open payload.
export function show(container, items, draw) {
  const old = new Map([...container.children].map((node) => [node.key, node]));
  const nodes = items.map((item, index) => {
    const key = JSON.stringify([item, item.id ? null : index]);
    return old.get(key) ?? Object.assign(typeof item === "string" ? element("p", {}, item) : draw(item), { key });
  });
  const hadFocus = container.contains(document.activeElement);
  for (const node of old.values()) if (!nodes.includes(node)) node.remove();
  nodes.forEach((node, index) => {
    if (container.children[index] !== node) container.insertBefore(node, container.children[index] ?? null);
  });
  if (hadFocus && !container.contains(document.activeElement)) container.focus();
}
