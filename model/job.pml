/*
 * One job that works in parts, with a checkpoint after each, and two workers. See docs/model.md.
 * events.pml explains the notation, the tokens and `calm`.
 */

#define PARTS 3
#define NOBODY 0

bool calm;

/* The job's row, and what its parts have written. */
byte token, progress;
bool is_leased, is_finished;
byte effects[PARTS];

hidden byte one_effect;

#define is_mine (token == _pid + 1)
#ifdef WITHOUT_TOKEN
#define may_commit (!is_finished)
#else
#define may_commit (is_mine && !is_finished)
#endif

inline let_go() { is_running = false; part = 0 }

active [2] proctype worker() {
    bool is_running;
    byte part;
end:
    do
    /* The claim brings the progress with it. */
    :: d_step {
        !is_running && !is_finished && !is_leased ->
        token = _pid + 1; is_leased = true; is_running = true; part = progress
    }
    /* A checkpoint, or after the last part the record that the job is done. */
    :: d_step {
        is_running && may_commit ->
        one_effect = effects[part] == 0;
        assert(one_effect);
        effects[part]++; part++; progress = part;
        if
        :: part == PARTS -> is_finished = true; token = NOBODY; is_leased = false; let_go()
        :: else
        fi
    }
    :: d_step { is_running && !may_commit -> let_go() }
    /* It raises or dies, and loses what it has done since its last checkpoint. */
    :: d_step { !calm && is_running -> is_leased = is_leased && !is_mine; let_go() }
    od
}

active proctype world() {
end:
    do
    :: d_step { !calm && is_leased -> is_leased = false }
    :: d_step { !calm -> calm = true }
    od
}

ltl everything_settles { [] (calm -> <> [] (is_finished && effects[0] && effects[1] && effects[2])) }
