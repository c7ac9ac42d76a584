"""Training a detector with Lightning. This imports the model, and the model never imports this."""
