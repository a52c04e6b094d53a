"""What the operator is told: logs, the audit record, metrics, traces and alerts."""
