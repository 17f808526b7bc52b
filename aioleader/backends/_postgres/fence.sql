-- aioleader_fence(name, token), which refuses a transaction once a later term has called it. It
-- works with any backend. This script can be run again.
--
-- The table holds the highest token of each name. Three kinds of advisory lock guard it. They last
-- until the transaction ends, so a pooled session keeps nothing, and pg_locks shows their holders.
--
-- * The term lock. Each transaction shares the lock of its own token. To raise the stored token, a
--   later term takes that token's lock exclusively. This alone keeps the commits in order.
-- * The raising lock. A transaction shares it if its token is above the stored one. Callers that
--   find it taken look for a later term, and give up if there is one. Otherwise a busy old leader
--   could keep its term lock taken for ever.
-- * The digit locks, whose keys spell the token of a transaction that has the raising lock. That
--   token is not committed yet, and others need it to decide whether they may end the transaction.
--
-- The raising lock's key is a hash of the name. A term lock's key is a hash of the token, with the
-- raising lock's key as the seed.

-- The key is the SHA-256 of the name, because a name may be too long for an index.
CREATE TABLE IF NOT EXISTS aioleader.fences (
    digest bytea PRIMARY KEY,
    name text NOT NULL,
    token numeric NOT NULL
);

-- The other transactions that are raising this fence, or have passed it with the token `stored`.
CREATE OR REPLACE FUNCTION aioleader.fence_holders(raising_lock bigint, stored numeric)
RETURNS TABLE (pid integer, transaction text, token numeric) LANGUAGE plpgsql AS $$
#variable_conflict use_column
DECLARE
    term_lock bigint := hashtextextended(stored::text, raising_lock);
BEGIN
    RETURN QUERY
    WITH locks AS MATERIALIZED (
        SELECT pid, virtualtransaction AS transaction, objsubid = 2 AS has_two_keys,
               classid::integer AS high, objid::bigint AS low
        FROM pg_locks
        WHERE locktype = 'advisory' AND mode = 'ShareLock' AND granted
        AND database = (SELECT oid FROM pg_database WHERE datname = current_database())
        AND pid IS DISTINCT FROM pg_backend_pid()
    ), holders AS (
        SELECT pid, transaction, bool_or((high::bigint << 32 | low) = raising_lock) AS is_raising
        FROM locks
        WHERE NOT has_two_keys AND (high::bigint << 32 | low) IN (raising_lock, term_lock)
        GROUP BY pid, transaction
    ), digits AS (
        SELECT transaction, max(low) * trunc(1e9 ^ (high & 15)) AS worth
        FROM locks WHERE has_two_keys AND high >> 4 = raising_lock >> 36
        GROUP BY transaction, high
    )
    SELECT pid, transaction, CASE WHEN is_raising THEN coalesce(sum(worth), 0) ELSE stored END
    FROM holders LEFT JOIN digits USING (transaction)
    GROUP BY pid, transaction, is_raising;
END $$;

-- Waits until no transaction of an earlier term is open, and ends those that take over a second.
-- Returns false at once if a later term is raising the fence.
CREATE OR REPLACE FUNCTION aioleader.fence_drain(raising_lock bigint, stored numeric, token numeric)
RETURNS boolean LANGUAGE plpgsql AS $$
DECLARE
    began timestamptz := clock_timestamp();
    -- If the statement timed out before it ended a frozen transaction, so would every retry.
    grace interval := least('1 s', nullif(current_setting('statement_timeout')::interval, '0') / 2);
    highest numeric;
    earlier text[];
    seen_before text[];
    pids integer[];
    overdue text;
BEGIN
    LOOP
        SELECT max(h.token), array_agg(h.transaction) FILTER (WHERE h.token < fence_drain.token),
               array_agg(h.pid) FILTER (WHERE h.token < fence_drain.token)
        INTO highest, earlier, pids FROM aioleader.fence_holders(raising_lock, stored) AS h;
        IF highest > token THEN
            RETURN false;
        ELSIF earlier IS NULL THEN
            RETURN true;
        ELSIF clock_timestamp() > began + '10 s' THEN
            RAISE 'aioleader_fence cannot end the open transaction of an earlier term, in %',
                coalesce('session ' || pids[1], 'pg_prepared_xacts')
            USING ERRCODE = 'lock_not_available', HINT = 'End it yourself. To have that done '
                'for you, let all replicas log in as one role that is not a superuser, or grant '
                'their roles pg_signal_backend.';
        ELSIF clock_timestamp() > began + grace THEN
            FOREACH overdue IN ARRAY earlier LOOP
                -- A transaction that is just ending releases its digit locks one by one, and may
                -- look earlier than it is. So it has to look earlier twice in a row.
                CONTINUE WHEN (overdue = ANY (seen_before)) IS NOT TRUE;
                BEGIN
                    -- PostgreSQL can end only a whole session, which a pool may have passed on
                    -- since the query above. So look for the transaction again at the last moment.
                    PERFORM pg_terminate_backend(pid) FROM pg_locks
                    WHERE virtualtransaction = overdue LIMIT 1;
                EXCEPTION WHEN insufficient_privilege THEN
                    NULL;  -- The transaction may still end by itself.
                END;
            END LOOP;
        END IF;
        seen_before := earlier;
        PERFORM pg_sleep(0.01);
    END LOOP;
END $$;

-- One try to replace the stored token, which is -1 if the name has no row. If another transaction
-- of this term is doing the same, this waits for it and returns false.
CREATE OR REPLACE FUNCTION aioleader.fence_raise(
    digest bytea, name text, term_lock bigint, stored numeric, token numeric
) RETURNS boolean LANGUAGE plpgsql AS $$
#variable_conflict use_variable
BEGIN
    IF NOT pg_try_advisory_xact_lock(term_lock) THEN
        -- Wait for a lock, and do not poll, so that PostgreSQL can detect a deadlock.
        PERFORM pg_advisory_xact_lock_shared(term_lock);
    ELSE
        IF stored < 0 THEN
            INSERT INTO aioleader.fences VALUES (digest, name, token) ON CONFLICT DO NOTHING;
        ELSE
            UPDATE aioleader.fences AS f SET token = token
            WHERE f.digest = digest AND f.token = stored;
        END IF;
        IF FOUND THEN
            RETURN true;
        END IF;
    END IF;
    -- Only an error releases the lock early. If it stayed, this term's other transactions that
    -- wait for it would run one after another.
    RAISE no_data_found;
EXCEPTION WHEN no_data_found THEN
    RETURN false;
END $$;

-- Passes the fence, raises it or refuses the caller. It reads by the index even while the table is
-- small, because at SERIALIZABLE a scan would make the terms of different names conflict.
CREATE OR REPLACE FUNCTION aioleader.fence_decide(
    digest bytea, name text, raising_lock bigint, token numeric
) RETURNS void LANGUAGE plpgsql SET enable_seqscan = off AS $$
#variable_conflict use_variable
DECLARE
    stored numeric;
BEGIN
    IF (name <> '' AND token >= 0 AND token < 1e144 AND token = trunc(token)) IS NOT TRUE THEN
        RAISE 'aioleader_fence takes a name that is not empty, and a whole number from 0 with at '
            'most 144 digits: pass term.name and term.token'
        USING ERRCODE = 'invalid_parameter_value';
    END IF;
    token := trunc(token);  -- 5.0 and 5 must have the same lock.

    LOOP
        -- Test the raising lock without keeping it. Nothing can cancel a statement between two
        -- calls in one expression, so the session is never left with the lock.
        IF NOT (pg_try_advisory_lock(raising_lock) AND pg_advisory_unlock(raising_lock)) THEN
            EXIT WHEN token < ANY (SELECT h.token FROM aioleader.fence_holders(raising_lock, -1) h);
        END IF;
        -- Lock before reading, so that the token cannot rise between the read and our commit.
        EXIT WHEN NOT pg_try_advisory_xact_lock_shared(hashtextextended(token::text, raising_lock));
        SELECT f.token INTO stored FROM aioleader.fences AS f WHERE f.digest = digest;
        IF stored = token THEN
            -- At these levels the read shows the row as of the transaction's start. Locking the
            -- row fails if a later term has changed it since.
            IF current_setting('transaction_isolation') IN ('repeatable read', 'serializable') THEN
                PERFORM FROM aioleader.fences AS f WHERE f.digest = digest FOR SHARE;
            END IF;
            RETURN;
        END IF;
        EXIT WHEN stored > token;

        -- The term's first transaction. Each digit lock has nine digits as its second key. Its
        -- first key has 28 bits of the raising lock's key, and then the digits' position.
        stored := coalesce(stored, -1);
        FOR place IN 0 .. (length(token::text) - 1) / 9 LOOP
            PERFORM pg_advisory_xact_lock_shared(
                (raising_lock >> 36 << 4 | place)::integer, (div(token, 1e9 ^ place) % 1e9)::integer
            );
        END LOOP;
        PERFORM pg_advisory_xact_lock_shared(raising_lock);
        EXIT WHEN NOT aioleader.fence_drain(raising_lock, stored, token);
        IF aioleader.fence_raise(
            digest, name, hashtextextended(stored::text, raising_lock), stored, token
        ) THEN
            RETURN;
        END IF;
    END LOOP;

    RAISE 'the term of % with token % is over: a later term has called aioleader_fence',
        to_json(left(name, 300)), token
    USING ERRCODE = 'AL003', HINT = 'Stop this work. If the current leader gets this error, tokens '
        'have fallen, as after a move to another cluster: stop all replicas, and delete the row '
        'from aioleader.fences.';
END $$;

-- Nearly every call is at READ COMMITTED, with the stored token, while nobody raises the fence. For
-- speed, this takes the same steps as fence_decide for that case alone, in fewer statements.
CREATE OR REPLACE FUNCTION aioleader.fence(name text, token numeric) RETURNS void
LANGUAGE plpgsql AS $$
#variable_conflict use_variable
DECLARE
    digest bytea := sha256(convert_to(name, 'UTF8'));
    raising_lock bigint := hashtextextended(encode(digest, 'hex'), 0);
BEGIN
    IF current_setting('transaction_isolation') = 'read committed'
        AND pg_try_advisory_lock(raising_lock) AND pg_advisory_unlock(raising_lock)
        AND pg_try_advisory_xact_lock_shared(hashtextextended(trunc(token)::text, raising_lock))
    THEN
        PERFORM FROM aioleader.fences AS f WHERE f.digest = digest AND f.token = token;
        IF FOUND THEN
            RETURN;
        END IF;
    END IF;
    PERFORM aioleader.fence_decide(digest, name, raising_lock, token);
END $$;

-- The name that applications call goes into the first schema on the search path. A role that may
-- not create anything there must still be able to set the backend up.
DO $$
BEGIN
    IF to_regprocedure('aioleader_fence(text, numeric)') IS NULL THEN
        CREATE FUNCTION aioleader_fence(name text, token numeric) RETURNS void
        LANGUAGE sql AS 'SELECT aioleader.fence(name, token)';
    END IF;
EXCEPTION WHEN insufficient_privilege OR invalid_schema_name THEN
    RAISE WARNING 'aioleader_fence was not created (%): call aioleader.fence instead', SQLERRM;
END $$;
