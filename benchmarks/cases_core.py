"""The core's own interfaces, 10,000 times each: 10 ms is 1 µs apiece."""

import asyncio

from harness import compared

import stallwatch

TIMES = 10_000
watchdog = stallwatch.Watchdog()


def stepping(watchdog=watchdog, **state):
    def job():
        with watchdog.run("benchmark") as run:
            for page in range(TIMES):
                with run.step("search", agent="researcher", input={"page": page, **state}) as step:
                    step.output = "three results"

    return job


@compared("trajectory-fuse's observe", "a step", "a step, learning its limit")
def steps(variant):
    def observe():
        from trajectory_fuse import Action, AgentFuse

        fuse = AgentFuse()
        for page in range(TIMES):
            arguments = {"page": page, "query": "tides"}
            fuse.observe(
                Action(tool="search", args=arguments, result="three results", success=True)
            )

    if "learning" in variant:
        return stepping(stallwatch.Watchdog(silent_after="auto"), query="tides")
    return stepping(query="tides") if variant == "a step" else observe


@compared("a tool, alert only", "a tool, recover", "a tool, a table of policies")
def policies(variant):
    table = {"search": "retry", "kind:tool": "abort", "*": "recover"}
    policy = "alert" if "alert" in variant else table if "table" in variant else "recover"
    search = stallwatch.watched(str, name="search")
    dog = stallwatch.Watchdog(on_stall=policy)

    def job():
        with dog.run("benchmark"):
            for page in range(TIMES):
                search(page)

    return job


@compared("a step, small state", "a step, 10,000 messages", "a step, 10 MB")
def large_state(variant):
    def history(length):
        return [{"role": "user", "content": f"message {n}"} for n in range(length)]

    return {
        "a step, small state": stepping(messages=history(1), document="x"),
        "a step, 10,000 messages": stepping(messages=history(10_000), document="x"),
        "a step, 10 MB": stepping(messages=history(1), document="x" * 10_000_000),
    }[variant]


@compared("a step", "watched, in a run", "watched, async", "watched, as a run of its own")
def watched(variant):
    @stallwatch.watched
    def fetch(page):
        return "three results"

    @stallwatch.watched
    async def afetch(page):
        return "three results"

    def inside():
        with watchdog.run("benchmark"):
            alone()

    def alone():
        for page in range(TIMES):
            fetch(page)

    async def awaiting():
        with watchdog.run("benchmark"):
            for page in range(TIMES):
                await afetch(page)

    return {
        "a step": stepping(),
        "watched, in a run": inside,
        "watched, async": lambda: asyncio.run(awaiting()),
        "watched, as a run of its own": alone,
    }[variant]


def repeating(action):
    def job():
        with watchdog.run("benchmark") as run, run.step("work") as step:
            for number in range(TIMES):
                action(step, number)

    return job


@compared("a step", "a token", "heartbeat", "mark_progress")
def tokens(variant):
    return {
        "a step": stepping(),
        "a token": repeating(lambda step, number: step.streamed(f" w{number}")),
        "heartbeat": repeating(lambda *_: stallwatch.heartbeat()),
        "mark_progress": repeating(lambda *_: stallwatch.mark_progress()),
    }[variant]


@compared("waiting_on, a chain of 10", "waiting_on, a chain of 10,000")
def waits(variant):
    def wait(step, number):
        with stallwatch.waiting_on("link0"):
            pass

    def at_the_head_of(length):
        run = stallwatch.Watchdog().run("chain").open()
        for number in range(length):
            run.step(f"link{number}").open().bind()
            stallwatch.waiting_on(f"link{number + 1}").__enter__()

        def job():
            with run.step("head") as step:
                for number in range(TIMES):
                    wait(step, number)

        return job

    return at_the_head_of(10 if variant.endswith("10") else 10_000)
