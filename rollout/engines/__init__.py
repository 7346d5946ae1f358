"""The inference engines, which all implement the protocol in `base`."""
