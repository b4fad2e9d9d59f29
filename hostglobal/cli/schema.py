"""`hostglobal schema` prints the JSON Schema of the YAML files, for editors."""

import argparse
import json

from hostglobal.config.schema import json_schema


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """It has none."""


def main(args: argparse.Namespace) -> None:
    print(json.dumps(json_schema(), indent=2))
