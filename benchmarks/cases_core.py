"""The core's own interfaces, 10,000 times each: 10 ms is 1 µs apiece."""

import asyncio

import stallwatch

TIMES = 10_000
watchdog = stallwatch.Watchdog()


def stepping(**state):
    def job():
        with watchdog.run("benchmark") as run:
            for page in range(TIMES):
                with run.step("search", agent="researcher", input={"page": page, **state}) as step:
                    step.output = "three results"

    return job


def steps():
    from trajectory_fuse import Action, AgentFuse

    def observe():
        fuse = AgentFuse()
        for page in range(TIMES):
            arguments = {"page": page, "query": "tides"}
            fuse.observe(
                Action(tool="search", args=arguments, result="three results", success=True)
            )

    return {"trajectory-fuse's observe": observe, "a step": stepping(query="tides")}


def large_state():
    def history(length):
        return [{"role": "user", "content": f"message {n}"} for n in range(length)]

    return {
        "a step, small state": stepping(messages=history(1), document="x"),
        "a step, 10,000 messages": stepping(messages=history(10_000), document="x"),
        "a step, 10 MB": stepping(messages=history(1), document="x" * 10_000_000),
    }


def watched():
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
    }


def repeating(action):
    def job():
        with watchdog.run("benchmark") as run, run.step("work") as step:
            for number in range(TIMES):
                action(step, number)

    return job


def tokens():
    return {
        "a step": stepping(),
        "a token": repeating(lambda step, number: step.streamed(f" w{number}")),
        "heartbeat": repeating(lambda *_: stallwatch.heartbeat()),
        "mark_progress": repeating(lambda *_: stallwatch.mark_progress()),
    }


def waits():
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

    return {f"waiting_on, a chain of {length:,}": at_the_head_of(length) for length in (10, 10_000)}
