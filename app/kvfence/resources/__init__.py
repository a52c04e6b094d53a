"""What tenants share of one process: its memory, its CPU and its timers."""
