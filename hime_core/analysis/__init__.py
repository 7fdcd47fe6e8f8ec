"""Looking inside a model: attention, hidden states, HIS and directions."""
