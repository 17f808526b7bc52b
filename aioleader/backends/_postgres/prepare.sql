-- aioleader's tables have a schema of their own, so that replicas with different search paths still
-- share them, and so that a migration tool does not take them for leftovers of the application's.

DO $$
DECLARE
    found_format integer;
BEGIN
    -- Replicas that start together take turns. The number is "aiolead" in ASCII.
    PERFORM pg_advisory_xact_lock(27419000021803364);
    -- CREATE SCHEMA IF NOT EXISTS would need the right to create one even if it exists.
    IF to_regnamespace('aioleader') IS NULL THEN
        CREATE SCHEMA aioleader;
    END IF;
    IF to_regclass('aioleader.meta') IS NOT NULL THEN
        SELECT format INTO found_format FROM aioleader.meta;
    END IF;
    IF found_format > 1 THEN
        RAISE 'the schema aioleader has format %', found_format USING ERRCODE = 'AL002';
    END IF;
END $$;
