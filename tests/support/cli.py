"""Runs commands as a user would."""

import json

from click.testing import CliRunner

from closeknit.cli.main import main


def closeknit(*args, env=None, stdin=None):
    """Run in this process. A traceback fails the test."""
    return CliRunner().invoke(main, [str(arg) for arg in args], stdin, env, catch_exceptions=False)


def closeknit_json(*args, **options):
    result = closeknit(*args, "-o", "json", **options)
    assert result.stdout, result.stderr
    return json.loads(result.stdout)
