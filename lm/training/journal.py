"""Moved."""

from lm.training import logs

Journal, Row = logs.RunLog, logs.Metrics
