"""The YAML policy: validated, reloaded and edited."""
