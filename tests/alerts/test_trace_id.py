from opentelemetry.sdk.trace import TracerProvider


def test_an_incident_has_the_id_of_the_trace_that_its_run_began_in(simulate):
    dog = simulate(stall_after=10)
    tracer = TracerProvider().get_tracer("app")
    with tracer.start_as_current_span("request") as span, dog.run("traced"):
        dog.advance(11, tick=1)
    with dog.run("untraced"):
        dog.advance(11, tick=1)
    trace_id = f"{span.get_span_context().trace_id:032x}"
    assert [incident.ids for incident in dog.opened] == [{"trace_id": trace_id}, {}]
