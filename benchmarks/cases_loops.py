"""What loops and caps cost an agent: 1,000 laps of a model call and a tool call."""

import random

from harness import compared

import stallwatch

RUNS, LAPS = 20, 50

dice = random.Random(1)
WORDS = ["".join(dice.choices("etaoinshrdlu", k=dice.randint(2, 9))) for _ in range(3000)]


def agent(result, **settings):
    watchdog = stallwatch.Watchdog(**settings)

    def job():
        for _ in range(RUNS):
            with watchdog.run("benchmark") as run:
                messages = [{"role": "user", "content": "Read."}]
                for page in range(LAPS):
                    with run.step("gpt", kind="model", input=messages) as step:
                        step.count_tokens(1000)
                    with run.step("read", kind="tool", input={"page": page}) as step:
                        step.output = result(page)
                    messages.append({"role": "tool", "content": "..."})

    return job


@compared("50 bytes", "50 bytes, with caps", "5 kB", "10 MB", "1,000 records", "one receipt")
def results(variant):
    pages = [" ".join(dice.choices(WORDS, k=900))[:5000] for _ in range(LAPS)]
    if variant == "10 MB":
        large = [page * 2000 for page in pages[:8]]
        return agent(lambda page: large[page % 8])
    if variant == "1,000 records":
        tables = [[{"id": n, "text": page[:50]} for n in range(1000)] for page in pages]
        return agent(tables.__getitem__)
    if variant == "one receipt":
        return agent(lambda page: "ok")
    caps = {"time": "1h", "tokens": 10**9} if "caps" in variant else None
    # A slice is a new string, whose hash is not yet cached.
    return agent(lambda page: pages[page][: 4999 if variant == "5 kB" else 50], caps=caps)
