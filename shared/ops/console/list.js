// The rows behind a count, a page at a time. The address says which: ?list=jobs&service=NAME&type=TYPE&reason=held

import { buttons, element, note, small } from "./dom.js";
import { dropButton } from "./repairs.js";
import { deadLetter, PAGE, row, rowsOf } from "./rows.js";
import { ask } from "./state.js";
import { label, link } from "./words.js";

export function list(view, places) {
  const { list: box, service, type, reason, failing, cause, digest, subject, cursor } = view;
  const place = places.find((each) => each.service === service);
  if (!place?.status || !["outbox", "inbox", "jobs", "dead-letters"].includes(box)) return note(`That list of ${service} cannot be read from here yet.`, "quiet");
  const areLetters = box === "dead-letters";
  // A look at dead letters rewrites them, so it is repeated only when their number has changed.
  const { value: page, error } = place.read(view, () => ask(box, { type, reason, failing, cause, digest, subject, cursor, ...PAGE, peer: place.peer }),
    (known) => !areLetters || known?.total !== place.status.broker.dead);
  const { items = [], next_cursor: next } = page ?? {};
  return [
    element("header", {},
      element("h2", {}, `The ${box.replace("-", " ")} of ${service} `, small(type, label(reason), failing && "failing", cause, digest && "one error", subject)),
      buttons(areLetters && items.length && dropButton(place, items), link({}, "Close"))),
    error ? note(`Cannot read the list. ${error.message}`) : !items.length && note(page ? "There are none now." : "Reading…", "quiet"),
    page && (areLetters ? items.map(deadLetter) : rowsOf(page, place, box).map(row)),
    next && note([`${items.length} are shown, the oldest first. `, link({ ...view, cursor: next }, "Next page")], "quiet"),
  ];
}
