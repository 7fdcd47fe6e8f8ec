"""Which objects a text names, and how fluent it is."""
