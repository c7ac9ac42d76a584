"""From local features to one vector an image."""
