-- Each statement stands alone and can be run again, so that any number of processes may start at once.
CREATE TABLE IF NOT EXISTS sw1_leases (
    process TEXT PRIMARY KEY, seen REAL, expires REAL, version INTEGER, floor INTEGER, card TEXT
);
-- A deleted record stays, without a body, until no reader can ask for its version.
CREATE TABLE IF NOT EXISTS sw1_records (
    process TEXT, key TEXT, grp TEXT, version INTEGER, body TEXT, UNIQUE (process, key)
);
CREATE INDEX IF NOT EXISTS sw1_by_version ON sw1_records (process, version);
CREATE INDEX IF NOT EXISTS sw1_deleted ON sw1_records (process, version) WHERE body IS NULL;
CREATE INDEX IF NOT EXISTS sw1_by_group ON sw1_records (grp, process) WHERE grp IS NOT NULL;
CREATE TABLE IF NOT EXISTS sw1_progress (grp TEXT PRIMARY KEY, at REAL);
CREATE TABLE IF NOT EXISTS sw1_news (
    id INTEGER PRIMARY KEY AUTOINCREMENT, process TEXT, grp TEXT, UNIQUE (process, grp)
);
CREATE TABLE IF NOT EXISTS sw1_mail (
    id INTEGER PRIMARY KEY AUTOINCREMENT, box TEXT, expires REAL, body TEXT
);
CREATE TABLE IF NOT EXISTS sw1_claims (key TEXT PRIMARY KEY, owner TEXT, expires REAL);

CREATE TRIGGER IF NOT EXISTS sw1_expire AFTER DELETE ON sw1_leases BEGIN
    DELETE FROM sw1_records WHERE process = OLD.process;
    DELETE FROM sw1_news WHERE process = OLD.process;
END;

-- A whole batch is one insert into this view. `changes` is {key: [group, body]}, and `progress` is
-- {group: seconds ago}.
CREATE VIEW IF NOT EXISTS sw1_write (
    process, now, expires, version, floor, whole, card, changes, progress
) AS SELECT 0, 0, 0, 0, 0, 0, 0, 0, 0 WHERE 0;

CREATE TRIGGER IF NOT EXISTS sw1_apply INSTEAD OF INSERT ON sw1_write BEGIN
    DELETE FROM sw1_leases WHERE NEW.whole AND process = NEW.process;
    DELETE FROM sw1_records WHERE NEW.whole AND process = NEW.process;
    INSERT INTO sw1_leases VALUES (NEW.process, NEW.now, NEW.expires, NEW.version, NEW.floor, NEW.card)
        ON CONFLICT (process) DO UPDATE SET seen = NEW.now, expires = NEW.expires,
            version = NEW.version, floor = max(floor, NEW.floor), card = NEW.card;
    DELETE FROM sw1_records WHERE process = NEW.process AND body IS NULL AND version <= NEW.floor;

    -- Who joins a group has the others' records to read.
    REPLACE INTO sw1_news (process, grp)
        SELECT NEW.process, json_extract(c.value, '$[0]') FROM json_each(NEW.changes) c
        WHERE NOT EXISTS (SELECT 1 FROM sw1_records WHERE process = NEW.process AND key = c.key)
            AND EXISTS (SELECT 1 FROM sw1_records WHERE grp = json_extract(c.value, '$[0]')
                AND process != NEW.process AND body IS NOT NULL);
    REPLACE INTO sw1_records
        SELECT NEW.process, key, json_extract(value, '$[0]'), NEW.version, json_extract(value, '$[1]')
        FROM json_each(NEW.changes);
    INSERT INTO sw1_progress
        SELECT p.key, NEW.now - p.value FROM json_each(NEW.progress) p
        WHERE EXISTS (SELECT 1 FROM sw1_records WHERE grp = p.key AND body IS NOT NULL)
        ON CONFLICT (grp) DO UPDATE SET at = max(at, excluded.at);
    REPLACE INTO sw1_news (process, grp)
        SELECT DISTINCT process, grp FROM sw1_records
        WHERE grp IN (
            SELECT json_extract(value, '$[0]') FROM json_each(NEW.changes)
            UNION SELECT key FROM json_each(NEW.progress)
        ) AND +process != NEW.process AND body IS NOT NULL;
END;

-- Last, since a store that has this table is taken to be complete.
CREATE TABLE IF NOT EXISTS sw1_history (name TEXT PRIMARY KEY, body TEXT);
