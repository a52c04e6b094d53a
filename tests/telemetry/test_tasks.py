from kvfence.telemetry import tasks
from kvfence.telemetry.logs import open_log


async def test_a_task_that_crashes_is_logged_without_its_text_and_started_again(monkeypatch, capfd):
    monkeypatch.setattr(tasks, "FIRST_RESTART_SECONDS", 0.001)
    crashes = [KeyError("a prompt")] * 2

    async def work():
        if crashes:
            raise crashes.pop()

    await tasks.start_supervised("Work", work, open_log())
    log = capfd.readouterr().err
    assert (log.count("task_crashed"), "KeyError" in log, "a prompt" in log) == (2, True, False)
