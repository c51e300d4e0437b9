// This service and its peers, each with what is known of it, or the reason why nothing is.

import { read } from "./state.js";

const ABOUT_MS = 30000;

// Work that has waited longer than this is late.
export const LATE_SECONDS = 10;

function place(peer) {
  const readings = [read("about", { peer }, ABOUT_MS), ...["status", "activity", "inbox/failures", "jobs/failures"].map((path) => read(path, { peer }))];
  const [about, status, activity, inbox, jobs] = readings.map((reading) => reading.value);
  return {
    peer, about, status, activity,
    service: about?.service,
    mayRepair: Boolean(about?.may_repair),
    groups: Object.entries({ inbox, jobs }).flatMap(([box, failures]) => (failures?.items ?? []).map((group) => ({ ...group, box, isCut: failures.is_cut }))),
    types: activity?.types ?? [],
    error: readings.find((reading) => reading.error)?.error,
    stale: readings.some((reading) => reading.stale),
    complete: readings.every((reading) => reading.value),
  };
}

export function readPlaces() {
  const own = place();
  const peers = own.about?.peers.map(place) ?? [];
  // A peer that has never answered has not said its name. If only one service is left, it is that one.
  const nameless = peers.filter((each) => !each.service);
  const left = own.about?.other_services.filter((name) => !peers.some((each) => each.service === name)) ?? [];
  for (const each of nameless) each.service = nameless.length === 1 && left.length === 1 ? left[0] : each.peer;
  own.service ??= "This service";
  own.unwatched = left.length > nameless.length ? left : [];
  return [own, ...peers];
}

export const pauseOf = (place, { box, type }) => place.types.find((each) => each.box === box && each.type === type && each.paused_at);

// What a row or a button needs to know of its place.
export const where = ({ peer, service, mayRepair }) => ({ peer, service, mayRepair });
