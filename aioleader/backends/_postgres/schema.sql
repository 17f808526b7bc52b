-- The tables of aioleader's PostgreSQL backend, in format 1. This script can be run again.

-- Each Lease is the JSON of a Kubernetes Lease, whose uid and version are in their own columns.
CREATE TABLE IF NOT EXISTS aioleader.leases (
    namespace text COLLATE "C",
    name text COLLATE "C",
    uid text NOT NULL,
    version bigint NOT NULL,
    lease text NOT NULL,
    PRIMARY KEY (namespace, name)
);

-- How each Lease looked when it was deleted, for a minute or more. A waiter that polls may miss a
-- lock's release. Here it can see that the deletion followed one, and so need not wait.
CREATE TABLE IF NOT EXISTS aioleader.deleted (
    LIKE aioleader.leases,
    PRIMARY KEY (namespace, name),
    UNIQUE (version)                 -- That of the deletion.
);

-- The longest lease duration that each election, set of shards or keyed lock has used lately. If
-- writes are lost, a term that they began may last that long, whatever the next writer's duration.
CREATE TABLE IF NOT EXISTS aioleader.durations (
    namespace text COLLATE "C",
    name text COLLATE "C",
    seconds integer NOT NULL,
    used_at timestamptz NOT NULL,    -- To within an hour, so that few renewals have to write it.
    PRIMARY KEY (namespace, name)
);

-- One row. Every write locks it until the commit, so versions rise in the order of the commits.
CREATE TABLE IF NOT EXISTS aioleader.meta (
    one_row boolean PRIMARY KEY DEFAULT true CHECK (one_row),
    format integer NOT NULL,
    last_version bigint NOT NULL,
    history text NOT NULL,           -- What aioleader.history() returned at the last write.
    history_changed_at timestamptz   -- When a write last found that it had changed.
);

-- A value that changes whenever committed writes may have been lost. A promotion starts a new
-- timeline, and a restored, truncated or recreated table gets a new file, as does each table in
-- a copy of the database.
CREATE OR REPLACE FUNCTION aioleader.history() RETURNS text LANGUAGE plpgsql AS $$
DECLARE
    file text := pg_relation_filepath(to_regclass('aioleader.leases'));
BEGIN
    RETURN concat_ws('/', (pg_control_system()).system_identifier,
                     left(pg_walfile_name(pg_current_wal_lsn()), 8), file);
EXCEPTION WHEN insufficient_privilege OR feature_not_supported OR undefined_function
          OR object_not_in_prerequisite_state THEN
    -- A hosted service may withhold those functions. Then any restart counts as a promotion.
    RETURN concat_ws('/', extract(epoch FROM pg_postmaster_start_time()), file);
END $$;

-- If what the rest of this script creates is here without this row, the tables or the schema were
-- dropped, perhaps during a term. An empty history makes the first write treat that as a restore.
INSERT INTO aioleader.meta (format, last_version, history)
SELECT 1, 0, CASE
    WHEN to_regproc('aioleader.write') IS NOT NULL THEN ''
    WHEN to_regproc('aioleader_fence') IS NOT NULL AND to_regproc('aioleader.fence') IS NULL THEN ''
    ELSE aioleader.history()
END
ON CONFLICT (one_row) DO NOTHING;

-- Raises an error unless a client that knows `client_format` may use this server's tables.
CREATE OR REPLACE FUNCTION aioleader.check_format(found_format integer, client_format integer)
RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    IF pg_is_in_recovery() THEN
        RAISE 'server is in hot standby mode' USING ERRCODE = 'AL001';
    ELSIF found_format IS NULL THEN
        RAISE 'the table aioleader.meta is empty' USING ERRCODE = 'undefined_table';
    ELSIF found_format > client_format THEN
        RAISE 'the schema aioleader has format %', found_format USING ERRCODE = 'AL002';
    END IF;
END $$;

-- Reads the Leases with some names, and those with some prefixes, as of one moment. The first row
-- has no name, and carries the last version. Both arguments are lists of {namespace, name}.
-- For the names, it also returns their rows in aioleader.deleted.
CREATE OR REPLACE FUNCTION aioleader.read(client_format integer, names json, prefixes json)
RETURNS TABLE (namespace text, name text, uid text, version bigint, lease text, is_deleted boolean)
LANGUAGE plpgsql STABLE SET lock_timeout = '2s' SET jit = off AS $$
#variable_conflict use_column
DECLARE
    state record;
    wanted record;
BEGIN
    SELECT * INTO state FROM aioleader.meta;
    PERFORM aioleader.check_format(state.format, client_format);
    version := state.last_version;
    RETURN NEXT;
    RETURN QUERY
        SELECT namespace, name, uid, version, lease, false
        FROM json_to_recordset(names) AS w (namespace text, name text)
        JOIN aioleader.leases USING (namespace, name);
    RETURN QUERY
        SELECT namespace, name, uid, version, lease, true
        FROM json_to_recordset(names) AS w (namespace text, name text)
        JOIN aioleader.deleted USING (namespace, name);
    FOR wanted IN SELECT * FROM json_to_recordset(prefixes) AS w (namespace text, name text) LOOP
        RETURN QUERY
            SELECT namespace, name, uid, version, lease, false FROM aioleader.leases
            WHERE namespace = wanted.namespace
            AND name >= wanted.name AND name < wanted.name || chr(127);
    END LOOP;
END $$;

-- Records that a write of the Lease `lease` has this duration, and returns the longest one in use.
-- A shorter duration replaces one that has not been used for a week, but not during a wait for it.
CREATE OR REPLACE FUNCTION aioleader.note_duration(
    namespace text, lease text, duration integer, history_changed_at timestamptz
) RETURNS integer LANGUAGE plpgsql AS $$
#variable_conflict use_variable
DECLARE
    -- Any seat may own a given shard, and the Lease of a lock's key does not last.
    name text := regexp_replace(lease, '[.](seat-[0-9]+|lock-[0-9a-f]+)$', '');
    longest record;
BEGIN
    SELECT d.seconds, d.used_at INTO longest FROM aioleader.durations AS d
    WHERE d.namespace = namespace AND d.name = name;
    IF duration = 0  -- A client sends this only to have the function compiled.
        OR (duration = longest.seconds AND longest.used_at > now() - interval '1 hour')
        OR (duration < longest.seconds AND (longest.used_at > now() - interval '1 week'
            OR history_changed_at > now() - longest.seconds * interval '1 second'))
    THEN
        RETURN longest.seconds;
    END IF;
    DELETE FROM aioleader.durations AS d WHERE d.namespace = namespace AND d.name = name;
    INSERT INTO aioleader.durations VALUES (namespace, name, duration, now());
    RETURN duration;
END $$;

-- Makes conditional writes and deletions, in order. A change applies only if its Lease has the
-- given uid and version, or is absent and the uid is empty. One with no `lease` is a deletion.
-- `answer` has the server's time, and for each change {"version": N}, {"wait": SECONDS} or {},
-- which is a conflict.
CREATE OR REPLACE PROCEDURE aioleader.write(client_format integer, changes json, INOUT answer json)
LANGUAGE plpgsql AS $$
DECLARE
    state record;
    change record;
    stored record;
    present_history text;
    moment timestamptz;
    longest integer;
    wait double precision;
    results json[] := '{}';
BEGIN
    -- At a stricter level, a write that has waited for the lock below would fail.
    IF current_setting('transaction_isolation') <> 'read committed' THEN
        COMMIT;
        SET TRANSACTION ISOLATION LEVEL READ COMMITTED;
    END IF;
    -- A term that is confirmed must survive a crash, whatever the application's default is.
    IF current_setting('synchronous_commit') IN ('off', 'local') THEN
        SET LOCAL synchronous_commit = on;
    END IF;
    -- Otherwise the sessions of clients that have given up would pile up behind a lock.
    SET LOCAL lock_timeout = '2s';

    SELECT * INTO state FROM aioleader.meta FOR UPDATE;
    PERFORM aioleader.check_format(state.format, client_format);
    LOCK TABLE aioleader.leases IN ROW EXCLUSIVE MODE;
    present_history := aioleader.history();
    moment := clock_timestamp();
    IF state.history <> present_history OR state.history_changed_at > moment THEN
        state.history_changed_at := moment;
    END IF;

    FOR change IN SELECT * FROM json_to_recordset(changes) AS c (
        namespace text, name text, uid text, version bigint, new_uid text, lease text,
        duration integer, starts_work boolean
    ) LOOP
        -- This comes first, so that a replica that only ever loses races is known too.
        longest := CASE WHEN change.duration IS NOT NULL THEN aioleader.note_duration(
            change.namespace, change.name, change.duration, state.history_changed_at
        ) END;

        SELECT uid, version, lease INTO stored FROM aioleader.leases
        WHERE namespace = change.namespace AND name = change.name FOR UPDATE;
        IF (coalesce(stored.uid, ''), coalesce(stored.version, 0)) <> (change.uid, change.version)
           OR (change.lease IS NULL AND NOT FOUND) THEN
            results := results || '{}'::json;
            CONTINUE;
        END IF;

        -- If writes were lost, one of them may have started a term that is still running. So a
        -- write that starts a term is refused for the longest duration after such a loss.
        wait := longest - extract(epoch FROM moment - state.history_changed_at);
        IF change.starts_work AND wait > 0 THEN
            results := results || json_build_object('wait', wait);
            CONTINUE;
        END IF;

        -- With the time as a floor, versions and tokens still rise after writes were lost.
        state.last_version := greatest(
            state.last_version + 1, change.version + 1, (extract(epoch FROM moment) * 1e6)::bigint
        );
        IF change.lease IS NULL THEN
            DELETE FROM aioleader.leases WHERE namespace = change.namespace AND name = change.name;
            DELETE FROM aioleader.deleted WHERE version < state.last_version - 60000000;
            INSERT INTO aioleader.deleted
            VALUES (change.namespace, change.name, stored.uid, state.last_version, stored.lease)
            ON CONFLICT (namespace, name) DO UPDATE
            SET uid = excluded.uid, version = excluded.version, lease = excluded.lease;
        ELSE
            -- This fails without the primary key, which a restore adds only after the rows.
            INSERT INTO aioleader.leases (namespace, name, uid, version, lease)
            VALUES (change.namespace, change.name, change.new_uid, state.last_version, change.lease)
            ON CONFLICT (namespace, name)
            DO UPDATE SET version = excluded.version, lease = excluded.lease;
        END IF;
        -- Any role can listen and notify, so this carries no data, and only prompts a read.
        PERFORM pg_notify('aioleader', change.namespace || '/' || change.name);
        results := results || json_build_object('version', state.last_version);
    END LOOP;

    UPDATE aioleader.meta SET (last_version, history, history_changed_at)
        = (state.last_version, present_history, state.history_changed_at);
    answer := json_build_object('time', extract(epoch FROM moment), 'results', results);
    -- The commit is left to the end of the statement. In here, statement_timeout could interrupt
    -- its wait for a synchronous standby, and the write would be confirmed all the same.
END $$;
