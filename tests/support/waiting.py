import time


def wait_for(condition, timeout_s=60, explain=lambda: "", pause_s=0.1):
    """The condition's first true value."""
    deadline_s = time.monotonic() + timeout_s
    while not (value := condition()):
        assert time.monotonic() < deadline_s, f"still false after {timeout_s} s\n{explain()}"
        time.sleep(pause_s)
    return value
