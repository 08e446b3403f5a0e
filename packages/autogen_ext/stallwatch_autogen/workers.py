def wrap_runtime(kind: type) -> None:
    pass
