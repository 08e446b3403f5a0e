"""A plugin and an adapter in a package of their own, laid out as an installer leaves it."""

import textwrap

from support import run_program

FILES = {
    "pager-1.0.dist-info/METADATA": "Metadata-Version: 2.1\nName: pager\nVersion: 1.0\n",
    "pager-1.0.dist-info/entry_points.txt": """
        [stallwatch]
        pager = pager
        broken = no_such_module
        [stallwatch.adapters]
        tiny_framework = pager:install
    """,
    "pager.py": """
        import threading, stallwatch
        paged = threading.Event()

        @stallwatch.hookimpl
        def stallwatch_incident(incident):
            print("paged:", incident.run, incident.status)
            paged.set()

        def install():
            import tiny_framework
            original, watchdog = tiny_framework.go, stallwatch.default_watchdog()
            tiny_framework.go = lambda job: watchdog.run("tiny").call(original, job)
    """,
    "tiny_framework.py": "def go(job): return job()",
}


def test_a_separate_package_is_found_by_its_entry_points(tmp_path):
    site = tmp_path / "site"
    for name, text in FILES.items():
        (site / name).parent.mkdir(parents=True, exist_ok=True)
        (site / name).write_text(textwrap.dedent(text))
    source = "import pager, tiny_framework; tiny_framework.go(pager.paged.wait)"
    command = ("-m", "stallwatch", "run", "--stall-after", "0.3")
    done = run_program(tmp_path, source, before=command, env={"PYTHONPATH": str(site)})
    assert done.returncode == 0
    assert done.stdout.startswith("paged: tiny open\n")
    assert "loading the plugin broken failed" in done.stderr
