-- One row. Every commit locks it, so positions are in the order in which commits become visible.
CREATE TABLE fleetd_clock (
    is_the_row boolean PRIMARY KEY DEFAULT true CHECK (is_the_row),
    commits bigint NOT NULL DEFAULT 0,
    -- Removals up to this position are forgotten.
    horizon bigint NOT NULL DEFAULT 0,
    -- Tells a server whether it has the right store.key.
    key_check bytea
);
INSERT INTO fleetd_clock DEFAULT VALUES;

CREATE TABLE fleetd_records (
    collection text COLLATE "C",
    key text COLLATE "C",
    -- NULL for a removed record, until every server has had time to notice.
    sealed bytea,
    written bigint NOT NULL,
    PRIMARY KEY (collection, key)
);
CREATE INDEX ON fleetd_records (written);
CREATE INDEX ON fleetd_records (written) WHERE sealed IS NULL;

CREATE TABLE fleetd_files (
    digest text COLLATE "C",
    piece integer,
    -- The last piece is written last, so it says that the file is whole.
    is_last boolean NOT NULL,
    used timestamptz NOT NULL DEFAULT now(),
    sealed bytea NOT NULL,
    PRIMARY KEY (digest, piece)
);

CREATE UNLOGGED TABLE fleetd_mail (
    number bigserial PRIMARY KEY,
    sender integer NOT NULL,
    recipient integer NOT NULL,
    posted timestamptz NOT NULL DEFAULT now(),
    sealed bytea NOT NULL
);

-- One statement, so that a server that freezes cannot keep the clock locked.
-- A condition is NULL for none, -1 for "if absent", and otherwise "if not written after this position".
CREATE FUNCTION fleetd_write(writer text, collections text[], keys text[], contents bytea[], conditions bigint[])
RETURNS boolean[] LANGUAGE plpgsql AS $$
DECLARE
    clock fleetd_clock;
    wanted record;
    last_written bigint;
    is_present boolean;
    holds boolean;
    made boolean[] := '{}';
BEGIN
    UPDATE fleetd_clock SET commits = commits + 1 RETURNING * INTO clock;
    FOR wanted IN
        SELECT * FROM unnest(collections, keys, contents, conditions) AS w (collection, key, sealed, condition)
    LOOP
        SELECT written, sealed IS NOT NULL INTO last_written, is_present
        FROM fleetd_records WHERE collection = wanted.collection AND key = wanted.key;
        holds := CASE
            WHEN wanted.condition IS NULL THEN true
            WHEN wanted.condition = -1 THEN is_present IS NOT TRUE
            ELSE wanted.condition BETWEEN greatest(clock.horizon, last_written) AND clock.commits - 1
        END;
        IF holds THEN
            INSERT INTO fleetd_records VALUES (wanted.collection, wanted.key, wanted.sealed, clock.commits)
            ON CONFLICT (collection, key) DO UPDATE SET sealed = excluded.sealed, written = excluded.written;
        END IF;
        made := array_append(made, holds);
    END LOOP;

    IF clock.commits - clock.horizon > 11000 THEN
        UPDATE fleetd_clock SET horizon = commits - 10000 RETURNING * INTO clock;
        DELETE FROM fleetd_records WHERE sealed IS NULL AND written <= clock.horizon;
    END IF;
    PERFORM pg_notify('fleetd_records', writer);
    RETURN made;
END $$;
