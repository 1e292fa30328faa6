"""Runs rdma-core's generic tests, and prints a line of JSON for each.

usage: rdma_core_suite.py DIR [--dev NAME] [--gid INDEX] [TEST...]

DIR holds the unpacked suite, as its subdirectory "tests". A TEST is a name as
printed, or the start of some; with none, all but the vendors' tests run.
"""

import json
import os
import sys
import time
import unittest

VENDOR_MODULES = ("test_mlx5", "test_efa", "test_cuda")


def name(test):
    return test.id().removeprefix("tests.")


class Report(unittest.TestResult):
    def startTest(self, test):
        super().startTest(test)
        self.started = time.monotonic()
        self.seen = len(self.errors), len(self.failures), len(self.skipped)

    def stopTest(self, test):
        super().stopTest(test)
        errors, failures, skips = self.seen
        outcome, details = "pass", []
        if failed := self.errors[errors:] + self.failures[failures:]:
            outcome, details = "fail", failed
        elif skipped := self.skipped[skips:]:
            outcome, details = "skip", skipped
        print(json.dumps({
            "test": name(test),
            "outcome": outcome,
            "seconds": round(time.monotonic() - self.started, 2),
            "detail": "\n".join(text for _, text in details),
        }), flush=True)


def cases(suite):
    for member in suite:
        if isinstance(member, unittest.TestSuite):
            yield from cases(member)
        else:
            yield member


def main():
    root = sys.argv.pop(1)
    sys.path[:0] = [root, os.path.join(root, "tests")]
    import tests

    tests.parser.parse_args()  # takes its own options out of sys.argv
    wanted = tuple(sys.argv[1:]) or ""
    report = Report()
    for test in cases(unittest.defaultTestLoader.loadTestsFromModule(tests)):
        if name(test).startswith(wanted) and not name(test).startswith(VENDOR_MODULES):
            test.run(report)


main()
