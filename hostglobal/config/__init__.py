"""YAML files as objects. PyYAML and pydantic are imported only when a file is loaded."""

from hostglobal.config.objects import Config, load_config

__all__ = ["Config", "load_config"]
