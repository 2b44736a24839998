"""transformers' own model classes: finding, building, filling, running and exporting them."""
