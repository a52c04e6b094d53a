"""The admin API, and the figures that it and the metrics report."""
