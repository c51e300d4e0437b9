// This service and its peers, each with what is known of it, or the reason why nothing is.

import { ask, read, state } from "./state.js";

async function look(peer, abouts) {
  abouts[peer] = await ask("about", { peer });
  if (!("has_docs" in abouts[peer])) throw new Error("It runs an older release. Open its own console.");
  try {
    return { status: await ask("status", { peer }), activity: await ask("activity", { peer }) };
  } catch (error) {
    if (!error.slug?.endsWith("silent")) throw error;
    // This needs no database. So if the service answers it, the database is what has kept the service silent.
    await ask("about", { peer });
    throw Object.assign(error, { slug: "database-unavailable" });
  }
}

function place(peer) {
  const { value, error, stale } = read(["place", peer], () => look(peer, state.abouts));
  const about = state.abouts[peer];
  const types = value?.activity.types ?? [];
  return {
    ...value, peer, about, types, error, stale, service: about?.service, mayRepair: about?.may_repair,
    // A browser has only six connections to this service, so a place that hangs is asked nothing more.
    read: (name, load, isWanted = () => true) => read([peer, name], load, (known) => !error && isWanted(known)),
    typeOf: ({ box, type }) => types.find((each) => each.box === box && each.type === type) ?? { unfinished: [] },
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

// A type's failures by cause. They can take seconds to work out, so they are read only while something is failing.
export function failuresOf(place, { box, type }) {
  const { value, error } = place.read([box, "failures"], () => ask(`${box}/failures`, { peer: place.peer }));
  return { error, groups: value?.items.filter((group) => group.type === type) ?? [] };
}
