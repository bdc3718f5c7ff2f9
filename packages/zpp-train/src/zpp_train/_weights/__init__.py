"""Reading, editing and freezing the weights of a prepared model."""
