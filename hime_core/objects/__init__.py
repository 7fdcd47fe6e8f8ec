"""Which objects a text names, and whether the photo shows them."""
