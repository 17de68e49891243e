"""What a model is: its family, its layers and what they cost."""
