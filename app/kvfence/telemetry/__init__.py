"""Logs, the audit log, metrics, traces and alerts."""
