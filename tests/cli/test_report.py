import json
import re
import shutil
import subprocess
from dataclasses import replace
from html import unescape

import pytest
from click.testing import CliRunner

from stallwatch import Culprit
from stallwatch.cli import main
from stallwatch.model.fields import Span
from support.alert_server import stall

STACK = ["threading.py:1 in run", "pool.py:2 in work", "app.py:41 in critic"]
DEADLOCK = stall(
    "article",
    id="dead01",
    at=2e9,
    kind="deadlock",
    summary="Deadlock: writer → critic → writer",
    cycle=["writer", "critic"],
    waits=[["editor", "writer"], ["writer", "critic"], ["critic", "writer"]],
    culprits=[Culprit(["article", "critic"], "lock", "app.py:41", "held by writer", STACK, [2])],
    timeline=[Span("outline", 10, 5, "done"), Span("critic", 5, None, "stuck")],
)
STALL = stall("révision", id="5ta11", at=1e9)
RESOLVED = replace(STALL, status="resolved", at=1e9 + 75, lasted=75, outcome="Work has resumed.")
LOG = "".join(f"{incident.to_json()}\n" for incident in (STALL, DEADLOCK, RESOLVED))


@pytest.fixture
def report(tmp_path):
    def report(content, *options):
        log = tmp_path / "log.jsonl"
        log.write_bytes(content if isinstance(content, bytes) else content.encode())
        return CliRunner().invoke(main, ["report", str(log), *options], catch_exceptions=False)

    return report


@pytest.mark.parametrize("wanted", ["chat-5521", "thread_id=chat-5521"])
def test_a_conversations_id_finds_its_incidents(report, wanted):
    ours = replace(DEADLOCK, id="c0ffee", ids={"thread_id": "chat-5521"})
    text = report(f"{LOG}{ours.to_json()}\n", "--run", wanted).stdout
    assert "Ids: thread_id=chat-5521" in text
    assert text.endswith("1 incident (deadlock: 1); 1 unresolved.\n")


def test_each_incident_is_printed_once_with_its_end(report):
    text = report(LOG).stdout
    assert text.count('Stalled: "révision"') == 1
    assert text.index("Resolved after 1m 15s. Work has resumed.") < text.index("Deadlock: writer")
    assert "at app.py:41 in critic" in text
    assert text.endswith("2 incidents (stall: 1, deadlock: 1); 1 unresolved.\n")
    assert "> app.py:41 in critic" in report(LOG, "--stacks").stdout


@pytest.mark.parametrize(
    "saved",
    [
        LOG.encode("utf-8-sig") * 2,
        LOG.encode("utf-16"),
        LOG.replace("\n", "\r\n\r\n"),
        LOG.rstrip(),
        "".join(reversed(LOG.splitlines(keepends=True))),
        LOG.replace('"version": 1', '"version": 1, "added_later": []'),
    ],
    ids=["joined with BOMs", "utf-16", "crlf", "no last newline", "reversed", "a new field"],
)
def test_a_log_reads_the_same_however_it_was_saved(report, saved):
    assert report(saved).output == report(LOG).output


@pytest.mark.parametrize(
    "line",
    [
        STALL.to_json()[:100],
        "[1]",
        replace(STALL, at=1e30).to_json(),
        replace(STALL, version=2).to_json(),
        replace(STALL, culprits=[Culprit(["a"], where="x", user_frames=[3])]).to_json(),
        replace(STALL, cycle=7).to_json(),
    ],
    ids=["cut", "no object", "time", "version", "frame", "type"],
)
def test_a_damaged_line_is_skipped_and_named(report, line):
    result = report(LOG + line)
    assert (result.exit_code, result.stdout) == (0, report(LOG).stdout)
    assert result.stderr.startswith("Skipped log.jsonl, line 4: ")


def test_a_rotated_log_still_gives_the_diagnosis(report):
    assert "POST llm.example.com" in report(RESOLVED.to_json()).stdout


def test_an_empty_log_is_fine_and_another_kind_of_file_is_not(report):
    assert report("").stdout == "No incidents.\n"
    result = report("name,age\n")
    assert result.exit_code == 1
    assert "log.jsonl, line 1" in result.stderr


@pytest.mark.parametrize("option", [("--run", "article"), ("--id", "DEAD"), ("--unresolved",)])
def test_filters(report, option):
    assert report(LOG, *option).stdout.endswith("1 incident (deadlock: 1); 1 unresolved.\n")


def test_stdin_is_read():
    assert "2 incidents" in CliRunner().invoke(main, ["report", "-"], input=LOG).stdout


def test_a_legacy_code_page_gets_the_report_too():
    result = CliRunner(charset="cp1252").invoke(main, ["report", "-"], input=LOG)
    assert "Deadlock: writer ? critic ? writer" in result.stdout


def test_names_cannot_steer_the_terminal(report):
    assert "\x07" not in report(stall("\x1b]0;title\x07").to_json()).stdout


def test_the_page_never_overwrites_the_log(report, tmp_path):
    assert report(LOG, "--html", str(tmp_path / "log.jsonl")).exit_code == 2
    assert "can't write" in report(LOG, "--html", str(tmp_path / "no" / "page.html")).stderr


@pytest.fixture
def browse(report, tmp_path):
    """The value of a JavaScript expression in the page, after `first` has run there."""
    browser = shutil.which("chromium") or shutil.which("google-chrome")
    if browser is None:
        pytest.skip("needs chromium")

    def browse(content, expression, first="", fragment=""):
        page = tmp_path / "page.html"
        assert report(content, "--html", str(page)).exit_code == 0
        probe = f"""<script>
            const all = (selector) => [...document.querySelectorAll(selector)];
            const texts = (selector) => all(selector).map((each) => each.textContent);
            {first};
            document.title = JSON.stringify({expression});
        </script>"""
        page.write_text(page.read_text("utf-8") + probe, "utf-8")
        command = [
            browser, "--headless", "--no-sandbox", f"--user-data-dir={tmp_path}/user",
            "--disable-background-networking", "--host-resolver-rules=MAP * ~NOTFOUND",
            "--dump-dom", page.as_uri() + fragment,
        ]  # fmt: skip
        dom = subprocess.run(command, capture_output=True, encoding="utf-8", timeout=100).stdout
        return json.loads(unescape(re.search("<title>(.*?)</title>", dom)[1]))

    return browse


def test_the_page_marks_the_cycle_the_stuck_steps_and_the_users_frames(browse):
    seen = browse(
        LOG,
        """[texts(".node text"), texts(".node.cycle text"), all(".edge.cycle").length,
            all(".span.stuck .bar").map((bar) => [bar.style.left, bar.style.width]),
            texts(".frame.own"), texts(".library:not([open]) .frame"),
            all("[src], link, a:not([href^='#'])").length]""",
    )
    assert seen == [
        ["editor", "writer", "critic"],
        ["writer", "critic"],
        2,
        [["50%", "50%"]],
        STACK[2:],
        STACK[:2],
        0,
    ]


def test_names_stay_text_in_the_page(browse):
    name = "</script></noscript><img src=x><!--{{ 1 }}\"'&amp;"
    culprit = Culprit([name, name], name, name, name, [name], [0])
    everywhere = {"id": name, "kind": name, "cycle": [name], "culprits": [culprit]}
    incident = stall(name, timeline=[Span(name, 1, None, name)], **everywhere)
    seen = browse(incident.to_json(), '[all("img").length, texts(".node title, .frame, main h2")]')
    assert seen == [0, [incident.summary, name, name]]


def test_any_of_10000_incidents_can_be_found_and_read(browse):
    log = "\n".join(stall(f"job-{n}", id=f"id{n}", at=n).to_json() for n in range(10_000))
    seen = browse(
        log,
        '[rows, texts("#list .summary"), texts("main h2"), texts(".node text")]',
        first="""const rows = all("#list a").length, search = all("#search")[0];
            search.value = "JOB-4321 app.py"; search.dispatchEvent(new Event("input"))""",
        fragment="#id7",
    )
    summary = 'Stalled: "job-{}" has made no progress for 10m 00s'.format
    assert seen == [100, [summary(4321)], [summary(7)], ["job-7", "fetch", "http at app.py:41"]]


def test_a_huge_cycle_is_drawn_short(browse):
    names = [f"s{n}" for n in range(1000)]
    seen = browse(replace(DEADLOCK, cycle=names, waits=[]).to_json(), 'texts(".node.cycle text")')
    assert seen == [*names[:7], "… 993 more"]
