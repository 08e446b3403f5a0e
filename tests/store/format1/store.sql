BEGIN TRANSACTION;
CREATE TABLE sw1_claims (key TEXT PRIMARY KEY, owner TEXT, expires REAL);
CREATE TABLE sw1_leases (
    process TEXT PRIMARY KEY, seen REAL, expires REAL, version INTEGER, floor INTEGER, card TEXT
);
INSERT INTO "sw1_leases" VALUES('3d32b27676947ca7',1.79889845576822638515e+09,1.79890205576822638511e+09,5,1,'{"version":1,"data":{"host":"worker-1","pid":9814,"program":"app.py","clock":3217.983385195,"beat":11,"stall_after":0.5,"silent_after":0.5,"recovers":false,"monitor":false,"steady_for":2.8330156490001173,"unlisted":0}}');
CREATE TABLE sw1_mail (
    id INTEGER PRIMARY KEY AUTOINCREMENT, box TEXT, expires REAL, body TEXT
);
CREATE TABLE sw1_news (
    id INTEGER PRIMARY KEY AUTOINCREMENT, process TEXT, grp TEXT, UNIQUE (process, grp)
);
CREATE TABLE sw1_progress (grp TEXT PRIMARY KEY, at REAL);
INSERT INTO "sw1_progress" VALUES('order-17',1.79889845400727248193e+09);
CREATE TABLE sw1_records (
    process TEXT, key TEXT, grp TEXT, version INTEGER, body TEXT, UNIQUE (process, key)
);
INSERT INTO "sw1_records" VALUES('3d32b27676947ca7','run-1',NULL,3,NULL);
INSERT INTO "sw1_records" VALUES('3d32b27676947ca7','run-2','order-17',5,'{"version":1,"data":{"type":"run","id":"order-17","steps":[{"id":2,"parent":null,"name":"review","started":3216.222378174,"alive":3216.222438447,"kind":"run"},{"id":3,"parent":2,"name":"write","started":3216.222484474,"alive":3216.222502117,"agent":"writer","waits":[{"id":1,"names":["critic"],"since":3216.222502117}],"reported":true}],"moved":3216.222438447,"shared":true,"completed":1,"last_step":"plan","last_step_at":3216.222438447}}');
INSERT INTO "sw1_records" VALUES('3d32b27676947ca7','incident-db36c55c5166',NULL,5,'{"version":1,"data":{"type":"incident","incident":{"version":1,"id":"db36c55c5166","status":"open","kind":"stall","at":1798898454.5550396,"run":"review","run_id":"order-17","pid":9814,"summary":"Stalled: \"review\" has made no progress for 0.5s","cycle":[],"chain":[],"culprits":[{"path":["review","writer","write"],"blocked_on":"agent","where":"app.py:11","detail":"waits on critic, but critic has no open step","stack":["app.py:11 in <module>"],"user_frames":[0],"quiet_for":0.502}],"more_culprits":0,"branches":1,"steps_completed":1,"last_step":"plan","last_step_ago":0.502,"quiet_for":0.502,"queue_depth":0,"waits":[],"timeline":[{"name":"plan","started":0.502,"ended":0.502,"state":"done"},{"name":"writer:write","started":0.502,"ended":null,"state":"stuck"}],"advice":"check the name that it waits on, and that this step gets started","actions":[],"outcome":"","lasted":null}}}');
CREATE INDEX sw1_by_version ON sw1_records (process, version);
CREATE INDEX sw1_deleted ON sw1_records (process, version) WHERE body IS NULL;
CREATE INDEX sw1_by_group ON sw1_records (grp, process) WHERE grp IS NOT NULL;
CREATE TRIGGER sw1_expire AFTER DELETE ON sw1_leases BEGIN
    DELETE FROM sw1_records WHERE process = OLD.process;
    DELETE FROM sw1_news WHERE process = OLD.process;
END;
CREATE VIEW sw1_write (
    process, now, expires, version, floor, whole, card, changes, progress
) AS SELECT 0, 0, 0, 0, 0, 0, 0, 0, 0 WHERE 0;
CREATE TRIGGER sw1_apply INSTEAD OF INSERT ON sw1_write BEGIN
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
DELETE FROM "sqlite_sequence";
INSERT INTO "sqlite_sequence" VALUES('sw1_news',0);
COMMIT;
