// A card for each type that is failing or waits for something, in this service and its peers, with its repairs.

import { article, count, figure, note, small, strong } from "./dom.js";
import { failuresOf } from "./places.js";
import { errorButtons, requeueButton, typeButtons } from "./repairs.js";
import { details } from "./rows.js";
import { journeyLink, listLink, tallyLinks, total, why } from "./words.js";

const SHOWN_ERRORS = 5;

// A few errors of one cause are kept apart, since what differs may be a status or a host. Many differ by an id.
const errorsOf = (group) => group.errors.length && group.different <= SHOWN_ERRORS
  ? group.errors.map((each) => ({ ...group, ...each, cause: null, text: each.last_error, errors: [each], different: 1 }))
  : [{ ...group, text: group.cause }];

function errorLine(place, type, each, isAlone) {
  const { text, cause, digest, different, errors, example } = each;
  const counted = text ? listLink(place, type, { cause, digest }, `${figure(each.count)} ×`) : `${figure(each.count)} ×`;
  return article({ key: text }, [counted, " ", strong(text ?? "No error was recorded.", "error")], errorButtons(place, type, each, isAlone),
    different > 1 && small(`${figure(different)} different errors, with a # where they differ`, ["for example ", journeyLink(example.subject ?? example.id)]),
    errors.length > 1 && details(`${place.peer} ${type.type} ${text}`, `The ${errors.length} most frequent`,
      () => errors.map((one) => note([listLink(place, type, { digest: one.digest }, `${figure(one.count)} ×`), ` ${one.last_error}`]))));
}

function errorLines(place, type, failing) {
  const { groups, error } = failuresOf(place, type);
  const errors = groups.flatMap(errorsOf).sort((a, b) => b.count - a.count).slice(0, SHOWN_ERRORS);
  const others = failing - total(errors, "count");
  return [
    errors.map((each) => errorLine(place, type, each, each.count === failing)),
    error && !place.stale && note(`Cannot read the errors. ${error.message}`),
    others > 0 && note([`${figure(others)} ${errors.length ? "more have other errors" : "have errors that are not read yet"}. `,
      listLink(place, type, { failing: true }, `See all ${figure(failing)}`)], "quiet"),
  ];
}

function typeCard(place, type) {
  const failing = total(type.unfinished, "failing");
  if (!failing && !type.paused_at && !type.unfinished.some((each) => each.trouble || ["held", "left"].includes(each.reason))) return null;
  const [stage, style] = type.failed ? ["failed", "failed"] : type.paused_at ? ["paused", "quiet"] : failing ? ["failing", "warn"] : ["waiting", "quiet"];
  return article({ key: `${place.peer} ${type.box} ${type.type}`, className: place.stale ? "stale" : "" },
    [strong(stage, `state ${style}`), ` in the ${type.box} of ${place.service}: `, strong(type.type)], typeButtons(place, type),
    note(tallyLinks(place, type), ""),
    type.unfinished.map((each) => why(place, type, each)).filter(Boolean).map((reason) => note(reason, "quiet")),
    failing && errorLines(place, type, failing));
}

const deadLetters = (place, dead) => article({ key: `${place.peer} dead letters`, className: place.stale ? "stale" : "" },
  [strong("dead", "state failed"), ` in ${place.service}: `, listLink(place, { box: "dead-letters" }, {}, count(dead, "letter")), " that could not be stored"],
  requeueButton(place, dead));

export const attention = (places) => places.map((place) => [
  place.types.map((type) => typeCard(place, type)),
  place.status?.broker.dead && deadLetters(place, place.status.broker.dead),
]);
