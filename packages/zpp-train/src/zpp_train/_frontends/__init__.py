"""Other libraries' ways of driving a prepared model."""
