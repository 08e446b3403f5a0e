"""A real crew that hangs, for `stallwatch demo`."""

from crewai import LLM, Agent, Crew, Task

from stallwatch import Watchdog
from stallwatch_crewai import StallwatchStepCallback


def silent_model(watchdog: Watchdog, url: str) -> object:
    """Kick off a crew whose model at `url` takes the request and never answers."""
    analyst = Agent(
        role="Market Analyst",
        goal="Spot trends",
        backstory="Reads every report.",
        llm=LLM(model="openai/gpt-4o-mini", base_url=url, api_key="none"),
    )
    task = Task(
        name="assess", description="Assess demand.", expected_output="A verdict", agent=analyst
    )
    callback = StallwatchStepCallback(watchdog)
    crew = Crew(name="market-report", agents=[analyst], tasks=[task], step_callback=callback)
    return crew.kickoff()
