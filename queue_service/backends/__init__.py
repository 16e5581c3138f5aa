"""The places where a queue's items can be kept, behind the one protocol in `base`."""
