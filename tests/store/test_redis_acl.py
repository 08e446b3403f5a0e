"""The ACL rule that the manual gives, on a real Redis."""

import re
from contextlib import closing
from importlib.resources import files
from pathlib import Path

from stallwatch.store.base import Batch, Change
from stallwatch.store.urls import open_store
from support.stores import RedisServer

MANUAL = (Path(__file__).parents[2] / "docs" / "processes.md").read_text()
RULE = re.search(r"redis-cli (ACL SETUSER .*?)```", MANUAL, re.S)[1]
WORDS = RULE.replace("\\", "").replace("'", "").split()


def test_the_rule_allows_just_the_commands_that_the_script_has():
    script = files("stallwatch.store").joinpath("script.lua").read_text()
    used = {f"+{name.lower()}" for name in re.findall(r"\('([A-Z]+)'[,)]", script)} - {"+wrongtype"}
    allowed = {word for word in WORDS if word.startswith("+")}
    assert allowed == used | {"+evalsha", "+script|load", "+select"}


def test_a_user_with_that_rule_can_do_everything(tmp_path):
    server = RedisServer(tmp_path)
    url = f"redis://stallwatch:PASSWORD@127.0.0.1:{server.port}/1"
    try:
        with server.client() as admin:
            admin.execute_command(*WORDS)
            with closing(open_store(url)) as store:
                for version, body in enumerate([b"x", None, b"y"], 1):
                    changes = {"k": Change(body, "g")}
                    batch = Batch("p", b"card", version, version == 1, changes, {"g": 0.0})
                    assert store.write(batch).accepted
                assert store.read({"p": 2})["p"].records == {"k": b"y"}
                assert (list(store.leases()), list(store.groups(["g"]))) == (["p"], ["g"])
                store.post("box", b"mail")
                assert (store.collect("box"), store.claim(["c"], "p")) == ([b"mail"], {"c"})
                store.set_history({"step": b"1"}, 60)
                assert store.history() == {"step": b"1"}
            assert [e for e in admin.acl_log() if not e["object"].startswith("client")] == []
    finally:
        server.stop()
