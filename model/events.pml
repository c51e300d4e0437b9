/*
 * One aggregate's events on their way from an outbox to their effect in another service. See docs/model.md.
 *
 * Each `d_step` is one transaction, or one message to or from the broker. Spin tries every order of them. A process
 * that it does not pick for a while is frozen, and a process can crash between any two of its steps.
 */

/* EACH_EVENT and ALL_EVENTS count this far too. */
#define EVENTS 2
#define NOBODY 0

/* Faults happen, any number of them, until this is set. It may never be. */
bool calm;

/*
 * Each claim has a new token. A process has one claim at a time, so its own number can stand for its newest token.
 * A lease that has run out keeps its token until the next claim.
 */
typedef Lease { byte token; bool is_running };

/* The producer's database. Events are numbered from 0. */
byte committed;
bool published[EVENTS];
Lease outbox_lease[EVENTS];

/* The broker. Its queue is a set, so it delivers in any order. */
bool was_sent[EVENTS];
byte on_the_wire[EVENTS];
bool queued[EVENTS];
byte unacknowledged[EVENTS];

/* The subscriber's database. `position` is the number of events that it knows to be applied. */
mtype = { absent, unfinished, processed };
mtype row[EVENTS] = absent;
Lease inbox_lease[EVENTS];
/* A row has a time only once it has been found to be the next of its lane. No other can be claimed. */
bool has_time[EVENTS];
byte position;
byte effects[EVENTS];

/* Where a process is, and which event it is working on. */
mtype = { idle, claimed, sent, confirmed, received, stored, acknowledged, called, finished };

#define BEFORE(e) (e > 0 -> e - 1 : 0)
#define EACH_EVENT(step) :: step(0) :: step(1)
#define ALL_EVENTS(holds) (holds(0) && holds(1))

/* Spin names a failed assertion by its text, so each promise is put into a variable first. */
hidden byte nothing_is_lost, one_effect, in_order;

inline take(lease) { lease.token = _pid + 1; lease.is_running = true }
inline clear(lease) { lease.token = NOBODY; lease.is_running = false }
inline let_go() { at = idle; event = 0 }
#define is_mine(lease) (lease.token == _pid + 1)

inline give_back(lease) {
    if
    :: is_mine(lease) -> clear(lease)
    :: else
    fi;
    let_go()
}

/* A dead process renews nothing, so its lease runs out. Others only ever see that, however long it takes. */
inline die_with(lease) {
#ifndef WITHOUT_LEASE_END
    if
    :: is_mine(lease) -> lease.is_running = false
    :: else
    fi;
#endif
    let_go()
}

active proctype producer() {
end:
    do
    :: d_step { committed < EVENTS -> committed++ }
    od
}

/* The relay: claim, publish, wait for the confirm, mark. */

inline claim_first_unpublished(e) {
    d_step {
        at == idle && e < committed && !published[e] && (e == 0 || published[BEFORE(e)]) && !outbox_lease[e].is_running ->
        take(outbox_lease[e]); event = e; at = claimed
    }
}

/* It asks for no token: a confirm is true whoever holds the lease now. */
inline mark() { published[event] = true; clear(outbox_lease[event]) }

inline hang_up() { on_the_wire[event] = on_the_wire[event] - (at == sent) }

active [2] proctype relay() {
    mtype at = idle;
    byte event;
end:
    do
    EACH_EVENT(claim_first_unpublished)
    :: d_step {
        at == claimed -> was_sent[event] = true; on_the_wire[event]++; at = sent;
#ifdef WITHOUT_MARK_AFTER_CONFIRM
        mark()
#endif
    }
    :: d_step { at == sent -> on_the_wire[event]--; queued[event] = true; at = confirmed }
    :: d_step { at == confirmed -> mark(); let_go() }
    /* The broker refuses the event, or the connection breaks before or after the queue has taken it. */
    :: d_step { !calm && at != idle -> hang_up(); give_back(outbox_lease[event]) }
    :: d_step { !calm && at != idle -> hang_up(); die_with(outbox_lease[event]) }
    od
}

/* The consumer: receive, store, acknowledge. */

inline receive(e) {
    d_step { at == idle && queued[e] -> queued[e] = false; unacknowledged[e]++; event = e; at = received }
}

#ifdef WITHOUT_POSITION
#define is_passed(e) false
#define is_next(e) true
#else
#define is_passed(e) (e < position)
#define is_next(e) (e <= position)
#endif

/* A duplicate is known by its row, or by the position once retention has removed the row. */
inline store() {
    if
    :: row[event] == absent && !is_passed(event) -> row[event] = unfinished; has_time[event] = is_next(event)
    :: else
    fi
}

active [2] proctype consumer() {
    mtype at = idle;
    byte event;
end:
    do
    EACH_EVENT(receive)
#ifdef WITHOUT_ACK_AFTER_COMMIT
    /* The event is counted as safe for as long as this process lives. */
    :: d_step { at == received -> at = acknowledged }
    :: d_step { at == acknowledged -> store(); unacknowledged[event]--; let_go() }
    :: d_step { !calm && at == acknowledged -> unacknowledged[event]--; let_go() }
#else
    :: d_step { at == received -> store(); at = stored }
    :: d_step { at == stored -> unacknowledged[event]--; let_go() }
#endif
    /* It crashes, or loses its connection. The broker takes back what was not acknowledged. */
    :: d_step { !calm && (at == received || at == stored) -> unacknowledged[event]--; queued[event] = true; let_go() }
    od
}

/* The scheduler: claim, call the handler, commit its writes with the record that it is done, and wake the next. */

inline claim_next_in_lane(e) {
    d_step {
        at == idle && has_time[e] && !inbox_lease[e].is_running ->
        take(inbox_lease[e]); event = e; at = called
    }
}

#ifdef WITHOUT_TOKEN
#define may_commit true
#else
#define may_commit (is_mine(inbox_lease[event]) && row[event] == unfinished)
#endif

inline commit() {
    one_effect = effects[event] == 0;
    assert(one_effect);
    in_order = event == 0 || effects[BEFORE(event)] > 0;
    assert(in_order);
    effects[event]++;
    row[event] = processed;
    has_time[event] = false;
    clear(inbox_lease[event]);
    position = (position > event -> position : event + 1)
}

#define must_be_woken(e) (row[e] == unfinished && is_next(e) && !has_time[e])

active [2] proctype scheduler() {
    mtype at = idle;
    byte event;
end:
    do
    EACH_EVENT(claim_next_in_lane)
    :: d_step {
        at == called ->
        if
        :: may_commit -> commit(); at = finished
        :: else -> at = idle
        fi;
        event = 0
    }
    /* Of two events, only the second can have been waiting. A process may die before it has woken that. */
    :: d_step { at == finished -> has_time[1] = has_time[1] || must_be_woken(1); let_go() }
    :: d_step { !calm && at == finished -> let_go() }
    /* The handler raises and its writes are rolled back, or the claim is handed back. */
    :: d_step { !calm && at == called -> give_back(inbox_lease[event]) }
    :: d_step { !calm && at == called -> die_with(inbox_lease[event]) }
    od
}

/* What happens to them all. */

inline relay_is_too_slow(e) { d_step { !calm && outbox_lease[e].is_running -> outbox_lease[e].is_running = false } }
inline scheduler_is_too_slow(e) { d_step { !calm && inbox_lease[e].is_running -> inbox_lease[e].is_running = false } }
/* Whatever was once sent can arrive at any later time, even from a relay that has died since. */
inline broker_repeats(e) { d_step { !calm && was_sent[e] && !queued[e] -> queued[e] = true } }
inline sweep(e) { d_step { must_be_woken(e) -> has_time[e] = true } }
inline retention(e) { d_step { row[e] == processed -> row[e] = absent } }

active proctype world() {
end:
    do
    EACH_EVENT(relay_is_too_slow)
    EACH_EVENT(scheduler_is_too_slow)
    EACH_EVENT(broker_repeats)
#ifndef WITHOUT_SWEEP
    EACH_EVENT(sweep)
#endif
    EACH_EVENT(retention)
    :: d_step { !calm -> calm = true }
    od
}

/* The promises that `commit` does not check. */

#define is_somewhere(e) \
    (!published[e] || on_the_wire[e] || queued[e] || unacknowledged[e] || row[e] == unfinished || effects[e])

active proctype watch() {
end:
    d_step { !ALL_EVENTS(is_somewhere) -> nothing_is_lost = false; assert(nothing_is_lost) }
}

#define is_done(e) (published[e] && !queued[e] && !unacknowledged[e] && row[e] != unfinished && effects[e] == 1)

ltl everything_settles { [] (calm -> <> [] ALL_EVENTS(is_done)) }
