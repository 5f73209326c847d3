"""What reads the topics."""

import pipeline.moved  # noqa: F401
