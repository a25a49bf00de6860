"""The logger of the engines, which stock handlers such as `StatsHandler` write to."""

import logging

engine_logger = logging.getLogger(__name__)
# Ignite's own records repeat every epoch and every exception.
engine_logger.addFilter(lambda record: record.module != "engine")
