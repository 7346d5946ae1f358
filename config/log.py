"""The one logger through which every package tells the user something."""

import logging

log = logging.getLogger("tandem")
