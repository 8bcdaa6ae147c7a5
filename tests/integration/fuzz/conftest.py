from tests.integration.fuzz.effort import TIMES, tried


def pytest_terminal_summary(terminalreporter):
    if TIMES:
        terminalreporter.write_line(f"{tried.total()} examples: {dict(tried)}")
