"""The clspan service. This folder works on its own, and owns the wire format."""
