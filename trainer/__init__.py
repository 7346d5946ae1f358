"""The driver: entry points, the loop, data, advantages, validation and metrics."""

import single_controller  # noqa: F401  (It keeps a user's config.py or reward.py from shadowing Tandem's packages.)
