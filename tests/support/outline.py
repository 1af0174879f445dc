"""What a recorder heard, in a form that a test can spell out."""


def outline(recorder):
    """A run in brief, after a grammar check: `( [ 1 2 val ] completed )`.

    A number is an iteration's end, brackets are an epoch, and a stage is a delivery of `accuracy`.
    """
    recorder.check()
    words = []
    for event in recorder.events:
        if event.name == "metrics" and "accuracy" in event.details["metrics"]:
            words.append(event.details["stage"])
        elif event.name == "iteration_end":
            words.append(str(event.iteration))
        elif event.name == "run_end":
            words += [event.details["status"], ")"]
        elif event.name not in ("metrics", "params", "artifact"):
            words.append(
                {"run_start": "(", "epoch_start": "[", "epoch_end": "]", "checkpoint": "save"}[event.name]
            )
    return " ".join(words)
