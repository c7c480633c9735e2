"""Lets a run that was cut off go on where it stopped.

`pytest -p tests.resume --passed-file FILE` leaves out the tests that FILE lists, and adds each one
that passes at once. `--passed-label` keeps apart the runs that share a file.
"""

from pathlib import Path


def pytest_addoption(parser):
    parser.addoption("--passed-file", type=Path, required=True)
    parser.addoption("--passed-label", default="passed")


def pytest_configure(config):
    config.pluginmanager.register(Record(config))


class Record:
    def __init__(self, config):
        self.path, self.label = config.option.passed_file, config.option.passed_label
        # With xdist the workers collect, and the controller hears of every result.
        self.is_worker = hasattr(config, "workerinput")
        self.passed = set(self.path.read_text().splitlines()) if self.path.exists() else set()
        self.failed = set()

    def pytest_collection_modifyitems(self, items):
        items[:] = [item for item in items if f"{self.label} {item.nodeid}" not in self.passed]

    def pytest_runtest_logreport(self, report):
        if report.failed:  # a back end's failure is a subtest's, after which the test itself passes
            self.failed.add(report.nodeid)
        if report.when == "teardown" and report.nodeid not in self.failed and not self.is_worker:
            with self.path.open("a") as file:
                print(self.label, report.nodeid, file=file)

    def pytest_sessionfinish(self, session, exitstatus):
        if exitstatus == 5 and self.passed:  # nothing was left to run
            session.exitstatus = 0
