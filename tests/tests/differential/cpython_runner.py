"""Runs tests of CPython's suite, and writes each case's outcome as JSON.

Usage: cpython_runner.py OUTPUT_PATH TEST_NAME...
"""

import json
import sys
import unittest
from collections.abc import Iterator
from pathlib import Path

# These use socket families that make the kernel load modules or that leave the network namespace.
EXCLUDED_CLASS_KEYWORDS = (
    "Bluetooth",
    "CAN",
    "ISOTP",
    "J1939",
    "KernelCrypto",
    "QIPCRTR",
    "RDS",
    "SCTP",
    "TIPC",
    "VSOCK",
)


def iterate_cases(suite: unittest.TestSuite) -> Iterator[unittest.TestCase]:
    for test in suite:
        if isinstance(test, unittest.TestSuite):
            yield from iterate_cases(test)
        else:
            yield test


def main() -> None:
    output_path = Path(sys.argv[1]).absolute()
    cases = [
        case
        for case in iterate_cases(unittest.defaultTestLoader.loadTestsFromNames(sys.argv[2:]))
        if not any(keyword in type(case).__name__ for keyword in EXCLUDED_CLASS_KEYWORDS)
    ]
    outcomes = {case.id(): {"outcome": "passed", "detail": ""} for case in cases}
    result = unittest.TestResult()
    unittest.TestSuite(cases).run(result)
    for outcome, entries in (
        ("skipped", result.skipped),
        ("failed", result.failures + result.errors),
    ):
        for case, detail in entries:
            # A subtest's outcome counts as that of its test case.
            outcomes[getattr(case, "test_case", case).id()] = {"outcome": outcome, "detail": detail}
    output_path.write_text(json.dumps(outcomes))


if __name__ == "__main__":
    from test import support  # type: ignore[import-not-found,unused-ignore]

    # As under regrtest: no test uses an optional resource, such as the internet.
    support.use_resources = []
    support.verbose = 0
    main()
