"""Composes a config from presets, YAML files and `key=value` arguments."""
